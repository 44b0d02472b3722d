"""The access policy: every question about what a caller may read or decide.

There is always a policy. A caller without a role has the `UnrestrictedPolicy`, so no service asks whether there is a
role. Services enforce the policy, through `table_sql` and the `require_` methods. An interface may use the `can_`
methods to choose which buttons to show, but enforces nothing itself.

A refusal must not reveal what the role may not see. So a service asks the policy before it looks at the data, and the
answer for something hidden is the same as for something that does not exist.
"""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from forge_dagster.core.errors import AccessDeniedError, Location
from forge_dagster.ontology.masking import NOTHING_MASKED, TypeMask
from forge_dagster.ontology.model import TypeModel
from forge_dagster.pipeline.masking import MaskedColumns
from forge_dagster.services.readable_tables import ReadableTables
from forge_dagster.sql.statement import Statement
from forge_dagster.sql.time_travel import TimeTravelCall
from forge_dagster.store.records import ERASED, Decision


class AccessPolicy(ABC):
    """What one caller may read and decide in the tables at one point in time.

    The questions are abstract, so that a new one cannot be left open for roles by mistake. A `table` is a full name,
    such as `objects.Customer`.
    """

    @property
    @abstractmethod
    def role(self) -> str | None:
        """The name of the caller's role, for messages."""

    @abstractmethod
    def for_tables(self, tables: ReadableTables) -> "AccessPolicy":
        """Return the same caller's policy for the tables at another point in time."""

    # Reading

    @abstractmethod
    def can_read(self, table: str) -> bool:
        """Return whether a table may be read at all. Some of its values may still be masked."""

    @abstractmethod
    def can_read_type(self, model: TypeModel) -> bool:
        """Return whether an object type or link may be read, whether or not it has been built."""

    @abstractmethod
    def readable_version(self, model: TypeModel) -> int:
        """Return the number of the version in which the caller reads an object type."""

    @abstractmethod
    def table_sql(self, table: str, location: Location | None = None) -> str:
        """Return the query for a table's rows, with NULL for masked values. Raise if it may not be read."""

    @abstractmethod
    def validate_query(self, statement: Statement) -> None:
        """Raise if the caller's own SQL could get at data other than through `table_sql`."""

    @abstractmethod
    def validate_time_arguments(self, call: TimeTravelCall) -> None:
        """Raise if the arguments of a call such as `orders(known_at := ...)` could read any data."""

    @abstractmethod
    def require_lookup(self, table: str) -> None:
        """Raise unless single objects of a published type may be looked up by their keys."""

    # Masks, for the services that read a type's private tables and mask what they return

    @property
    @abstractmethod
    def masked_columns(self) -> MaskedColumns:
        """The columns of all tables that are masked for the caller."""

    @abstractmethod
    def mask_of(self, table: str) -> TypeMask:
        """Return what is masked in a published object type or link."""

    @abstractmethod
    def masked_in_trace(self, table: str) -> set[str]:
        """Return the columns of a table that a trace must not show."""

    @abstractmethod
    def masked_in_reports(self, project_default: MaskedColumns) -> MaskedColumns:
        """Return what the report of an action masks. Without a role, that is what a build's reports mask."""

    @abstractmethod
    def redacting_errors(self) -> AbstractContextManager[None]:
        """Return a context that replaces any of DuckDB's errors that could quote a masked value."""

    # Deciding

    @abstractmethod
    def can_see_decision(self, decision: Decision) -> bool:
        """Return whether a decision is listed for the caller. Parts of it may still be masked."""

    @abstractmethod
    def can_decide_matches(self, table: str) -> bool:
        """Return whether pairs of a type's records may be confirmed and rejected."""

    @abstractmethod
    def can_resolve_conflict(self, table: str, reference: str) -> bool:
        """Return whether conflicts about one reference property of a type may be resolved."""

    @abstractmethod
    def can_run_action(self, table: str, action: str) -> bool:
        """Return whether an action may be run on the objects of its type."""

    @abstractmethod
    def can_erase(self, table: str) -> bool:
        """Return whether a type's objects may be erased, and let back in."""

    @abstractmethod
    def can_undo(self, decision: Decision | None) -> bool:
        """Return whether a decision may be undone. None stands for one that does not exist."""

    @abstractmethod
    def require_conflict_right(self) -> None:
        """Raise unless the caller may resolve conflicts at all."""

    @abstractmethod
    def require_action_right(self, action: str) -> None:
        """Raise unless the caller may run an action at all."""

    @abstractmethod
    def require_unrestricted(self, activity: str) -> None:
        """Raise for any role. `activity` completes the sentence "The role may not ..."."""

    def require_match_decision(self, table: str) -> None:
        if not self.can_decide_matches(table):
            raise self.refusal(f"decide the matches of {table}")

    def require_erasure(self, table: str) -> None:
        if not self.can_erase(table):
            raise self.refusal(f"erase the objects of {table}")

    def require_undo(self, decision: Decision | None) -> None:
        if not self.can_undo(decision):
            raise self.refusal("undo this decision")

    def require_record_names(self, table: str) -> None:
        """Raise unless a type's records may be looked up by their names, such as `crm:17`."""
        self.require_lookup(table)
        if self.mask_of(table).record:
            raise self.refusal(f"see the names of the records of {table}")

    def refusal(self, activity: str, location: Location | None = None, hint: str = "") -> AccessDeniedError:
        """Return the error for something that the caller may not do."""
        message = f"The role {self.role} may not {activity}."
        return AccessDeniedError(message, location, hint, fields={"role": self.role or ""})


def hides_free_text(mask: TypeMask) -> bool:
    """Return whether the reasons that people gave for a type's decisions are masked. They may quote anything."""
    return bool(mask.properties) or mask.record


def hides_conflict(mask: TypeMask, reference: str) -> bool:
    """Return whether a conflict about a reference property is masked, with its id, its object and its candidates."""
    return mask.key or reference in mask.properties


@dataclass(frozen=True)
class UnrestrictedPolicy(AccessPolicy):
    """The policy without a role: everything may be read and decided.

    It needs no compiled project, so published data stays readable while the project's files are broken.
    """

    _tables: ReadableTables

    @property
    def role(self) -> None:
        return None

    def for_tables(self, tables: ReadableTables) -> "UnrestrictedPolicy":
        return UnrestrictedPolicy(tables)

    def can_read(self, table: str) -> bool:
        return True

    def can_read_type(self, model: TypeModel) -> bool:
        return True

    def readable_version(self, model: TypeModel) -> int:
        return model.number

    def table_sql(self, table: str, location: Location | None = None) -> str:
        return self._tables.queries[table]()

    def validate_query(self, statement: Statement) -> None:
        pass

    def validate_time_arguments(self, call: TimeTravelCall) -> None:
        pass

    def require_lookup(self, table: str) -> None:
        pass

    @property
    def masked_columns(self) -> MaskedColumns:
        return MaskedColumns()

    def mask_of(self, table: str) -> TypeMask:
        return NOTHING_MASKED

    def masked_in_trace(self, table: str) -> set[str]:
        return set()

    def masked_in_reports(self, project_default: MaskedColumns) -> MaskedColumns:
        return project_default

    def redacting_errors(self) -> AbstractContextManager[None]:
        return nullcontext()

    def can_see_decision(self, decision: Decision) -> bool:
        return decision.kind != ERASED

    def can_decide_matches(self, table: str) -> bool:
        return True

    def can_resolve_conflict(self, table: str, reference: str) -> bool:
        return True

    def can_run_action(self, table: str, action: str) -> bool:
        return True

    def can_erase(self, table: str) -> bool:
        return True

    def can_undo(self, decision: Decision | None) -> bool:
        return True

    def require_conflict_right(self) -> None:
        pass

    def require_action_right(self, action: str) -> None:
        pass

    def require_unrestricted(self, activity: str) -> None:
        pass
