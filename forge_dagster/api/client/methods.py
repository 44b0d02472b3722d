"""Writes the module `client`: the class `Client`, with a method for each link, action and named query.

def correct_city(self, key: runtime.Key, *, city: str, **options: Unpack[runtime.ActionOptions]) -> ...:
    return self._run("correct_city", key, {"city": city}, models.CustomerV1, options)
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from forge_dagster.api.client import runtime
from forge_dagster.api.client.models import Models
from forge_dagster.api.client.source import INDENT, Scope, bracketed, docstring, separated, string
from forge_dagster.api.schemas import about_property
from forge_dagster.api.surface import LinkSurface, Surface, VersionSurface
from forge_dagster.ontology.actions import CompiledAction
from forge_dagster.ontology.compiler.consumers import NamedQuery
from forge_dagster.ontology.parameters import Parameters
from forge_dagster.ontology.spec import LINK_ENDS

_MODELS = "models."
_KEY = "key: runtime.Key"


@dataclass(frozen=True)
class _Argument:
    """A keyword argument of a method."""

    #: What the API calls it, and what Python does.
    name: str
    variable: str
    hint: str
    is_required: bool = False
    description: str = ""

    @property
    def declaration(self) -> str:
        return f"{self.variable}: {self.hint}" + ("" if self.is_required else " | None = None")


class ClientModule:
    def __init__(self, surface: Surface, models: Models) -> None:
        self._surface = surface
        self._models = models
        self._default_versions = {each.type: each.number for each in surface.versions if each.is_default}

    def lines(self) -> list[str]:
        return separated([*self._object_classes(), self._actions_class(), self._queries_class(), self._client()], 2)

    def _client(self) -> list[str]:
        about = "`url` is the address of forge serve. `timeout` is how many seconds to wait for it, in each request."
        return [
            "class Client(runtime.Client):",
            *docstring(f"The API of {self._surface.project}. Threads may share one client.", about, depth=1),
            "",
            "    def __init__(self, url: str, token: str, *, timeout: float = 60) -> None:",
            "        super().__init__(url, token, timeout)",
            "        self.objects = ObjectTypes(self._connection)",
            "        self.actions = Actions(self._connection)",
            "        self.queries = Queries(self._connection)",
        ]

    # Objects

    def _object_classes(self) -> Iterator[list[str]]:
        """Yield a class for each version that has links or can be matched, and then the class that has all versions."""
        attributes = Scope()
        by_type = attributes.add_all(self._default_versions)
        assignments = []
        for version in self._surface.versions:
            model = self._models.objects[version.type, version.number]
            collection = "runtime.Objects" if version.has_keys else "runtime.ObjectSet"
            if methods := list(self._object_methods(version)):
                yield _class(f"{model}Objects({collection}[{_MODELS}{model}])", "", methods)
                collection = f"{model}Objects"
            attribute = attributes.add(model)
            arguments = ["connection", _MODELS + model, string(f"{version.type}@{version.number}")]
            assignments += bracketed(f"self.{attribute} = {collection}(", arguments, ")", depth=2)
            if version.is_default:
                assignments.append(f"{INDENT * 2}self.{by_type[version.type]} = self.{attribute}")
        constructor = [f"{INDENT}def __init__(self, connection: runtime.Connection) -> None:"]
        about = "The objects of each type. A name without a version means the newest when this package was written."
        yield _class("ObjectTypes", about, [constructor + (assignments or [f"{INDENT * 2}pass"])])

    def _object_methods(self, version: VersionSurface) -> Iterator[list[str]]:
        scope = Scope([*dir(runtime.Objects), "match"])
        links = [link for link in version.links if link.other_type in self._default_versions]
        names = scope.add_all(link.name for link in links)
        for link in links:
            for direction in link.directions:
                name = names[link.name] if direction == link.directions[0] else scope.add(f"{link.name}_reverse")
                yield from self._link_methods(link, direction, name, scope)
        if version.can_match:
            yield self._match_method(version)

    def _link_methods(self, link: LinkSurface, direction: str, name: str, scope: Scope) -> Iterator[list[str]]:
        number = self._default_versions[link.other_type]
        other = _MODELS + self._models.objects[link.other_type, number]
        arguments = [string(direction), other, str(number)]
        summary = f"Yield the linked {link.other_type} objects"
        if len(link.directions) > 1:
            summary += ", following the link " + ("forwards" if direction == "to" else "backwards")
        body = bracketed("return self._linked(", ["key", string(link.name), *arguments], ")", depth=2)
        yield _method(name, [_KEY], f"Iterator[{other}]", [f"{summary}.", link.description], body)
        if link.versions and (newest := link.versions[-1]).properties:
            own = _MODELS + self._models.links[link.name, newest.number]
            pinned = ["key", string(f"{link.name}@{newest.number}"), *arguments, own]
            body = bracketed("return self._linked_with_properties(", pinned, ")", depth=2)
            about = [f"{summary}, each with the properties of its link."]
            yield _method(scope.add(f"{name}_with_properties"), [_KEY], f"Iterator[tuple[{other}, {own}]]", about, body)

    def _match_method(self, version: VersionSurface) -> list[str]:
        owner = self._models.objects[version.type, version.number]
        stored = [prop for prop in version.properties if not prop.derived]
        variables = Scope(["limit"]).add_all(prop.name for prop in stored)
        arguments = [
            _Argument(each.name, variables[each.name], self._models.hint(owner, each, _MODELS)) for each in stored
        ]
        signature = ["*", *(each.declaration for each in arguments), "limit: int = 10"]
        about = ["Return the objects that these values may be about, the likeliest first. Nothing is stored."]
        return _method("match", signature, "list[runtime.Match]", about, _call("_match", [], arguments, ["limit"]))

    # Actions and queries

    def _actions_class(self) -> list[str]:
        actions = {each.action.spec.action: each.action for each in self._surface.actions}
        methods = [self._action_method(name, actions[each]) for each, name in Scope().add_all(actions).items()]
        about = "The actions. Each also takes reason, valid_from, dry_run and idempotency_key."
        return _class("Actions(runtime.Actions)", about, methods)

    def _action_method(self, name: str, action: CompiledAction) -> list[str]:
        keys, key = _key_arguments(action)
        taken = [*keys, "options", *runtime.ActionOptions.__annotations__]
        arguments = self._arguments(action.parameters, taken)
        signature = [*keys.values(), *_keyword_only(arguments), "**options: Unpack[runtime.ActionOptions]"]
        subject = (self._models.links if action.spec.link else self._models.objects).get((action.type, action.version))
        after = [_MODELS + subject if subject else "None", "options"]
        body = _call("_run", [string(action.spec.action), key], arguments, after)
        return _method(name, signature, "runtime.ActionResult", [action.spec.description, _about(arguments)], body)

    def _queries_class(self) -> list[str]:
        queries = {each.query.spec.query: each.query for each in self._surface.queries}
        names = Scope(dir(runtime.Queries)).add_all(queries)
        methods = [self._query_method(name, queries[each]) for each, name in names.items()]
        return _class("Queries(runtime.Queries)", "The named queries.", methods)

    def _query_method(self, name: str, query: NamedQuery) -> list[str]:
        arguments = self._arguments(query.parameters, ())
        known = self._models.rows.get(query.spec.query)
        row = _MODELS + known if known else "dict[str, Any]"
        body = _call("_run", [string(query.spec.query)], arguments, [row])
        about = [query.spec.description, _about(arguments)]
        return _method(name, _keyword_only(arguments), f"list[{row}]", about, body)

    def _arguments(self, parameters: Parameters, taken: Iterable[str]) -> list[_Argument]:
        arguments = []
        for name, variable in Scope(taken).add_all(parameters).items():
            spec, hint = parameters.specs[name], self._models.hint(parameters.owner, parameters[name], _MODELS)
            default = "" if spec.default is None else f"By default {spec.default}."
            description = " ".join(filter(None, [spec.description, about_property(parameters[name]), default]))
            arguments.append(_Argument(name, variable, hint, name in parameters.required, description))
        return arguments


def _key_arguments(action: CompiledAction) -> tuple[Mapping[str, str], str]:
    """Return the declaration of each argument for a key, by name, and the expression for what is sent."""
    if action.spec.link:
        ends = [end for end in LINK_ENDS if end not in action.values]
        return {end: f"{end}: runtime.Key" for end in ends}, f"[{', '.join(ends)}]" if ends else "None"
    if action.needs_key:
        return {"key": _KEY}, "key"
    if action.key.name in action.values:
        return {}, "None"
    return {"key": f"{_KEY} | None = None"}, "key"


def _keyword_only(arguments: Sequence[_Argument]) -> list[str]:
    return ["*", *(each.declaration for each in arguments)] if arguments else []


def _about(arguments: Sequence[_Argument]) -> str:
    return "\n".join(f"{each.variable}: {each.description}" for each in arguments if each.description)


def _call(method: str, before: Sequence[str], arguments: Sequence[_Argument], after: Sequence[str]) -> list[str]:
    """Return the statement that passes keyword arguments on as a dict, between other arguments."""
    start = f"return self.{method}("
    items = [f"{string(each.name)}: {each.variable}" for each in arguments]
    values = bracketed("{", items, "},", depth=3)
    if len(values) == 1:
        return bracketed(start, [*before, values[0].strip().removesuffix(","), *after], ")", depth=2)
    first, last = ([f"{INDENT * 3}{each}," for each in others] for others in (before, after))
    return [INDENT * 2 + start, *first, *values, *last, f"{INDENT * 2})"]


def _method(name: str, signature: Sequence[str], result: str, about: Sequence[str], body: list[str]) -> list[str]:
    head = bracketed(f"def {name}(", ["self", *signature], f") -> {result}:", depth=1)
    return [*head, *docstring(*about, depth=2), *body]


def _class(head: str, description: str, methods: Iterable[list[str]]) -> list[str]:
    return [f"class {head}:", *separated([docstring(description, depth=1), *methods], 1)]
