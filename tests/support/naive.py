"""What the manual says about objects, done the slow and obvious way: one day at a time, with no SQL.

Mapping `a` is undated, `b` has valid_from, and `c` has valid_from and valid_to. Days are small integers.
"""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from math import inf

PROPERTIES = ("number", "name", "note", "size", "site")
DAYS = range(-1, 6)
#: Arrivals are later than every day.
FIRST_ARRIVAL = 100


@dataclass(frozen=True)
class Row:
    mapping: str
    id: int
    number: str | None
    start: int | None
    end: int | None
    quality: int | None
    name: str | None
    note: str | None
    size: int | None
    site: str | None
    #: The values of a set, one letter each. A ! is refused.
    tags: str | None
    arrivals: dict = field(default_factory=dict, compare=False)

    @property
    def record(self):
        return f"{self.mapping}:{self.id}"

    @property
    def since(self):
        return -inf if self.start is None else self.start

    @property
    def until(self):
        return inf if self.end is None else self.end

    @property
    def untimed(self):
        return self.until < self.since

    @property
    def faulty(self):
        return self.untimed or (self.size or 0) < 0

    @property
    def tag_set(self):
        return set(self.tags or "") - {"!"}

    def holds(self, day):
        return self.since <= day < self.until

    def states(self, name):
        return getattr(self, name) not in (None, self.record)


def stored(given, before, arrival):
    """The rows that count, and the records with a refused row."""
    rows, refusing = [], set()
    for record in {row.record for row in given}:
        own, earlier = ([row for row in each if row.record == record] for each in (given, before))
        accepted, refused = _judged(own, earlier)
        refusing |= {record} if refused or any("!" in (row.tags or "") for row in own) else set()
        kept = _bridged(accepted + _kept(accepted, refused, earlier), refused)
        rows += [_arrived(row, earlier, arrival) for row in _settled(kept)]
    return rows, refusing


def _judged(own, earlier):
    keyed = [row for row in own if not row.faulty and row.number]
    newest = [row for row in keyed if row.since == max(other.since for other in keyed)]
    had = {row.number for row in earlier}
    key = min(((row.number not in had, row.number) for row in newest), default=(0, None))[1]
    refused = [row for row in own if row.faulty or (row in newest and row.number != key)]
    return [row for row in own if row not in refused], refused


def _kept(accepted, refused, earlier):
    kept = []
    for row in earlier:
        ends = [other.until for other in refused if other.start == row.start and not other.untimed]
        replaced = ends or not accepted
        if replaced and all(other.start != row.start for other in accepted):
            end = min(max(ends, default=inf), row.until)
            kept.append(
                replace(row, end=None if end == inf else end, number=row.number if row.states("number") else None)
            )
    return kept


def _bridged(accepted, refused):
    gaps = [
        gap
        for gap in refused
        if not gap.untimed and gap.start is not None and all(row.start != gap.start for row in accepted)
    ]
    rows = []
    for row in accepted:
        end = row.until
        if any(gap.since == end for gap in gaps):
            while further := [gap.until for gap in gaps if gap.since <= end < gap.until]:
                end = max(further)
        rows.append(replace(row, end=None if end == inf else end))
    return rows


def _settled(rows):
    keyed = sorted((row for row in rows if row.number), key=lambda row: (row.since, row.number))
    for row in rows:
        following = min((other.start for other in rows if other.since > row.since), default=None)
        number = keyed[-1].number if keyed else row.record
        yield replace(row, number=number, end=following if row.mapping == "b" else row.end)


def _arrived(row, earlier, arrival):
    arrivals = {}
    for name in PROPERTIES:
        same = [old for old in earlier if getattr(old, name) == getattr(row, name)]
        exact = [old for old in same if (old.start, old.end) == (row.start, row.end)]
        overlapping = [old for old in same if old.since < row.until and row.since < old.until]
        arrivals[name] = min((old.arrivals[name] for old in exact or overlapping), default=arrival)
    return replace(row, arrivals=arrivals)


@dataclass
class World:
    """`decisions` are those in force, oldest first, each as (about, subject, candidates, chosen).

    `tag_edits` are so too, each as (number, tag, whether it adds it, first day).
    """

    rows: list
    decisions: list
    site_resolves: bool
    one_to_one: bool
    tag_edits: list

    def rank(self, row, name):
        newest = -(row.arrivals[name] if row.start is None else row.start)
        first = {"name": "bac".index(row.mapping), "size": inf if row.quality is None else -row.quality}.get(name, 0)
        return first, newest, row.record, getattr(row, name)

    def _contest(self, rows, about, subject, choice, conflicts):
        """The rows that are not held back."""
        arenas, standing = defaultdict(list), []
        for row in rows:
            arenas[row.mapping if self.site_resolves else ""].append(row)
        for rivals in arenas.values():
            choices = frozenset(map(choice, rivals))
            holder = choice(min(rivals, key=lambda row: (row.arrivals["site"], row.record, choice(row))))
            settled = len(choices) == 1
            for decided_about, decided_subject, seen, chosen in self.decisions:
                if (
                    (decided_about, decided_subject) == (about, subject)
                    and chosen in choices
                    and len(choices & seen) > 1
                ):
                    holder, settled = chosen, choices <= seen
            conflicts |= set() if settled else {(about, subject, choices)}
            standing += [row for row in rivals if choice(row) == holder]
        return standing

    def _sites(self, holding, conflicts):
        claims = {}
        for number in {row.number for row in holding if row.site}:
            own = [row for row in holding if row.number == number and row.site]
            standing = self._contest(own, "site", number, lambda row: row.site, conflicts)
            best = min(standing, key=lambda row: self.rank(row, "site"))
            claims[number] = [row for row in standing if row.site == best.site]
        winners = {number: min(rows, key=lambda row: self.rank(row, "site")) for number, rows in claims.items()}
        for site in {row.site for row in winners.values()} if self.one_to_one else ():
            rivals = [row for rows in claims.values() for row in rows if row.site == site]
            standing = self._contest(rivals, "links.hosts", site, lambda row: row.number, conflicts)
            holder = min(standing, key=lambda row: self.rank(row, "site")).number
            winners = {number: row for number, row in winners.items() if row.site != site or number == holder}
        return winners

    def winners(self, day, conflicts=None):
        """The row that gives each property of each object. An object without a name is withheld."""
        holding = [row for row in self.rows if row.holds(day)]
        sites, objects = self._sites(holding, set() if conflicts is None else conflicts), {}
        for number in {row.number for row in holding}:
            own = [row for row in holding if row.number == number]
            won = {
                name: min((row for row in own if row.states(name)), key=lambda row: self.rank(row, name), default=None)
                for name in PROPERTIES[:-1]
            }
            objects |= {number: {**won, "site": sites.get(number)}} if won["name"] else {}
        return objects

    def tags(self, number, day):
        tags = {tag for row in self.rows if row.number == number and row.holds(day) for tag in row.tag_set}
        for edited, tag, adds, since in self.tag_edits:
            if edited == number and since <= day:
                tags = tags | {tag} if adds else tags - {tag}
        return sorted(tags)

    def objects(self, day):
        return {
            (
                number,
                f"[{', '.join(self.tags(number, day))}]",
                *(won[name] and getattr(won[name], name) for name in PROPERTIES[1:]),
            )
            for number, won in self.winners(day).items()
        }

    def conflicts(self):
        found = set()
        for day in DAYS:
            self.winners(day, found)
        return found

    def statements(self):
        """Each value of each record with each unbroken run of days on which it holds."""
        days = defaultdict(set)
        for row in self.rows:
            stated = [(name, str(getattr(row, name))) for name in filter(row.states, PROPERTIES)]
            for name, value in (*stated, *(("tags", tag) for tag in row.tag_set)):
                days[row.number, row.record, name, value] |= set(filter(row.holds, DAYS))
        return {
            (*statement, first, next(day for day in range(first, DAYS.stop + 1) if day not in held))
            for statement, held in days.items()
            for first in held
            if first - 1 not in held
        }
