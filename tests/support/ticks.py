"""Runs jobs and sensor ticks as Dagster's daemon would, in this process."""

import dagster as dg

QUIET = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}


def run(defs, instance, job=None, **options):
    job = defs.resolve_job_def(job) if job else defs.resolve_implicit_global_asset_job_def()
    return job.execute_in_process(instance=instance, raise_on_error=False, run_config=QUIET, **options)


class Ticks:
    def __init__(self, defs, instance):
        self.defs, self.instance, self.cursor = defs, instance, None

    def __call__(self):
        context = dg.build_sensor_context(instance=self.instance, definitions=self.defs, cursor=self.cursor)
        tick = self.defs.resolve_sensor_def("forge_sensor").evaluate_tick(context)
        self.cursor = tick.cursor
        for event in tick.asset_events:
            self.instance.report_runless_asset_event(event)
        return tick

    def follow(self):
        [request] = self().run_requests
        job = self.defs.resolve_job_def(request.job_name)
        if request.asset_selection is not None:
            job = job.get_subset(
                asset_selection=set(request.asset_selection), asset_check_selection=set(request.asset_check_keys)
            )
        return request, job.execute_in_process(
            instance=self.instance, raise_on_error=False, run_config=QUIET, tags=request.tags
        )
