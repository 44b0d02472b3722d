"""All of forge.yaml, put together from the settings of each feature."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, field_validator

from forge_dagster.config.settings import Addresses, EngineName, EngineSettings, MainlineSetting, Review, SparkSettings
from forge_dagster.config.spec import Markings
from forge_dagster.config.storage_settings import StorageSettings
from forge_dagster.ingest.spec import Source


def _named(value: Any) -> Any:
    return {"name": value} if isinstance(value, str) else value


class Config(StorageSettings, MainlineSetting):
    name: str
    sources: dict[str, Source] = {}
    engine: Annotated[EngineSettings, BeforeValidator(_named, json_schema_input_type=EngineName | EngineSettings)] = (
        Field(default_factory=EngineSettings)
    )
    spark: SparkSettings = Field(default_factory=SparkSettings)
    urls: Addresses = Field(default_factory=Addresses)
    review: Review | None = None
    unmasked_in_reports: Markings = ()
    """Markings whose values may show in samples of failing rows, errors and logs."""

    @property
    def places(self) -> list[str]:
        return [*super().places, *(source.path for source in self.sources.values())]

    @field_validator("sources", mode="before")
    @classmethod
    def _none_yet(cls, value: Any) -> Any:
        return {} if value is None else value
