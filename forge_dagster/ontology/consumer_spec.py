"""The YAML documents that use a version of a type, its *consumers*: named queries, actions and roles.

The docstrings of fields appear in the JSON schema, and so in users' editors.
"""

import json
import re
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from forge_dagster.config.spec import Markings, Spec
from forge_dagster.ontology.spec import LINK_ENDS, TypedValueSpec, YamlText


class Parameter(TypedValueSpec):
    """A value that whoever runs an action or a query passes to it."""

    default: YamlText | None = None
    required: bool = True
    """Whether it needs a value, from the caller or from its default. Otherwise it is NULL when it is left out."""

    @field_validator("default", mode="before", json_schema_input_type=str | float | bool | list[Any] | None)
    @classmethod
    def _accept_list(cls, default: Any, info: ValidationInfo) -> Any:
        if isinstance(default, list) and info.data.get("many"):
            return json.dumps(default, default=str, ensure_ascii=False)
        return default


def _expand_parameter(value: Any) -> Any:
    return {"type": value} if isinstance(value, str) else value


_Parameter = Annotated[Parameter, BeforeValidator(_expand_parameter, json_schema_input_type=str | Parameter)]


def _validate_parameter_names(parameters: dict[str, Parameter]) -> dict[str, Parameter]:
    for name in parameters:
        if not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII):
            raise ValueError(f'"{name}" cannot be a parameter\'s name. Use letters, digits and _.')
    return parameters


_Parameters = Annotated[dict[str, _Parameter], AfterValidator(_validate_parameter_names)]


class Query(Spec):
    """A query that has a name, and is checked with the project."""

    query: str = Field(pattern=r"^\w+$")
    description: str = ""
    parameters: _Parameters = {}
    """The values that its caller gives. The SQL names each as $name."""
    sql: str


def is_web_address(url: str) -> bool:
    """Return whether this is an HTTP or HTTPS URL with a host, and with a valid port if it has one."""
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


class Webhook(Spec):
    """The receiver to notify each time that an action is run."""

    url: str | None = None
    url_env: str | None = None
    """The environment variable that holds the URL, for one that is a secret."""
    token_env: str | None = None
    """The environment variable that holds a bearer token."""
    markings: Markings = ()
    """What the receiver may see unmasked."""

    @model_validator(mode="after")
    def _validate_address(self) -> Self:
        if (self.url is None) == (self.url_env is None):
            raise ValueError("A webhook has one address. Give either url or url_env.")
        if self.url is not None and not is_web_address(self.url):
            raise ValueError("This is not a web address. Write it as in https://example.org/hook.")
        if self.url is not None and urlsplit(self.url).username:
            raise ValueError("This URL holds a secret. Put it in an environment variable, and name that in url_env.")
        return self


def _expand_webhook(value: Any) -> Any:
    return {"url": value} if isinstance(value, str) else value


class Action(Spec):
    """A change that people may make: it edits, creates or removes an object, and may notify a receiver."""

    action: str = Field(pattern=r"^\w+$")
    object: str | None = None
    """A type and its version, as in Customer@1."""
    link: str | None = None
    """In place of object: a many-to-many link that it creates or removes."""
    creates: bool = False
    """Whether it makes a new object or link, with the values of set."""
    removes: bool = False
    """Whether it ends the object or link. Its history stays."""
    description: str = ""
    parameters: _Parameters = {}
    when: YamlText | None = None
    """A condition over the object and the $parameters."""
    otherwise: str | None = None
    """The sentence that people are shown when the condition does not hold."""
    set: dict[str, YamlText | None] = {}
    """SQL over the object and the $parameters, for each property to edit."""
    notify: Annotated[Webhook, BeforeValidator(_expand_webhook, json_schema_input_type=str | Webhook)] | None = None

    @property
    def subject(self) -> str:
        """The type or link as it is written, perhaps with a version."""
        return self.object or self.link or ""

    @model_validator(mode="after")
    def _validate_has_effect(self) -> Self:
        if (self.object is None) == (self.link is None):
            raise ValueError("An action is about one thing. Give either object or link.")
        if self.creates and self.removes:
            raise ValueError("An action cannot both create and remove. Declare two.")
        if self.link and not self.creates and not self.removes:
            raise ValueError("An action on a link needs creates: true or removes: true.")
        if self.removes and self.set.keys() - (LINK_ENDS if self.link else ()):
            raise ValueError("An action that removes sets no property. Remove set.")
        if not (self.set or self.notify or self.creates or self.removes):
            raise ValueError("This action does nothing. Add set, creates, removes or notify.")
        if self.otherwise and self.when is None:
            raise ValueError("otherwise says why the condition does not hold, and there is none. Add when.")
        return self


class Role(Spec):
    """What a group of people may read and decide."""

    role: str
    description: str = ""
    objects: tuple[str, ...] = ()
    """The types that it may read, each with its version."""
    markings: Markings = ()
    """What it may see unmasked."""
    decides: tuple[Literal["matches", "conflicts", "erasures"], ...] = ()
    """What it may decide and undo, for its types."""
    actions: tuple[str, ...] = ()
    """The actions that it may run and undo."""
