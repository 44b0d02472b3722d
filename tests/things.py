"""Small ontologies over CSV files, each of which is a source in snapshot mode."""

import textwrap


def declare(scratch, ontology, **files):
    sources = "".join(f"  {name}: {{path: {name}.csv, mode: snapshot}}\n" for name in files)
    scratch.write({"forge.yaml": f"name: t\nsources:\n{sources}", "ontology/t.yaml": textwrap.dedent(ontology)})
    return deliver(scratch, **files)


def deliver(scratch, **files):
    """Spaces part the lines."""
    return scratch.write(
        {f"{name}.csv": "\n".join(text.split()).replace("~", " ") + "\n" for name, text in files.items()}
    )


def failing(build, dataset):
    return {check.name: check.failing_rows for check in build[dataset].checks if not check.passed}
