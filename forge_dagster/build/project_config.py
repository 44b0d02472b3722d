"""All of forge.yaml, put together from the settings of each feature."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, field_validator

from forge_dagster.config.settings import (
    Addresses,
    EngineName,
    EngineSettings,
    Keep,
    MainlineSetting,
    Review,
    SparkSettings,
)
from forge_dagster.config.spec import Markings
from forge_dagster.config.storage_settings import StorageSettings
from forge_dagster.ingest.spec import Source


def _expand_engine_name(value: Any) -> Any:
    """Read `engine: spark` as `engine: {name: spark}`."""
    return {"name": value} if isinstance(value, str) else value


class Config(StorageSettings, MainlineSetting):
    """The settings of a project."""

    name: str
    sources: dict[str, Source] = {}
    engine: Annotated[
        EngineSettings, BeforeValidator(_expand_engine_name, json_schema_input_type=EngineName | EngineSettings)
    ] = Field(default_factory=EngineSettings)
    spark: SparkSettings = Field(default_factory=SparkSettings)
    urls: Addresses = Field(default_factory=Addresses)
    review: Review | None = None
    keep: Keep | None = None
    unmasked_in_reports: Markings = ()
    """Markings whose values may show in samples of failing rows, errors and logs."""

    @property
    def places(self) -> list[str]:
        return [*super().places, *(source.path for source in self.sources.values())]

    @field_validator("sources", mode="before")
    @classmethod
    def _allow_empty_key(cls, value: Any) -> Any:
        return {} if value is None else value

    @field_validator("sources")
    @classmethod
    def _complete_sources(cls, sources: dict[str, Source]) -> dict[str, Source]:
        return {name: source.completed(name) for name, source in sources.items()}
