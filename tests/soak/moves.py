"""The operator of a stack without a pool, who edits, fails, parks, replaces and kills."""

import copy
from dataclasses import replace

from hypothesis import strategies as st

from tests.soak import stack_file
from tests.soak.dealing import Move, Operator, move, next_name

_PATIENCE = 2  # how many more moves a failing, parked or unfinished stack is left so


class FleetOperator(Operator):
    def __init__(self, file, games):
        super().__init__(file, games)
        self.is_applied = True  # the last `up` is known to have ended well
        self.is_sound = True  # each node is known to have its machine, under today's name
        self.parked_node = ""  # by `gpunode park`
        self.unfinished_for = 0

    # What the operator knows.

    @property
    def rented(self):
        return [group for group in self.file.groups if group.is_rented]

    @property
    def is_broken(self):
        return any(group.is_broken for group in self.file.groups)

    @property
    def is_parked(self):
        return any(group.is_parked for group in self.file.groups)

    @property
    def is_grown(self):
        return any(group.count > 1 for group in self.file.groups)

    @property
    def is_unfinished(self):
        return bool(not self.is_applied or self.is_parked or self.parked_node or self.is_grown)

    @property
    def can_be_refused(self):
        """A machine that may not be there has no data to guard."""
        return bool(self.rented) and self.is_sound and not self.is_broken

    def is_due(self, name):
        if name == "take_back":
            return self.is_unfinished
        return self.unfinished_for <= _PATIENCE and super().is_due(name)

    def make(self, made, **how):
        made = replace(made, file=made.file or copy.deepcopy(self.file), **how)
        if made.outcome == "works" and made.command != "park" and self.is_broken:
            made = replace(made, outcome="fails")
        if made.outcome != "refused" and made.command != "park":
            # Some resources refuse `--replace`, and then nothing is applied.
            is_whole = made.outcome == "works" and made.replace is None
            is_idle = made.outcome == "works" and self.is_applied
            self.is_applied = is_whole or is_idle
            self.is_sound &= not made.changes_machines
            self.is_sound |= is_whole and not self.is_parked
            self.parked_node = "" if is_whole else self.parked_node
        self.unfinished_for = self.unfinished_for + 1 if self.is_unfinished else 0
        self.moves.append(made)

    # Changes. Each edits the file, and returns the plain `up` that applies it.

    def change_idle(self):
        group = self.any_group()
        group.idle = None if group.idle else 7200
        return Move(f"{'add' if group.idle else 'remove'} the idle limit of {group.name}")

    def harmless_edit(self):
        edits = (self.change_clients, self.change_max_uptime, self.change_idle, self.change_model)
        return self.one_of(*edits)

    def _change_machine(self, group, is_disposable):
        what = self.pick(["gpu", "image"])
        setattr(group, f"has_other_{what}", not getattr(group, f"has_other_{what}"))
        group.is_disposable = is_disposable
        return f"change the {what} of {group.name} with{'' if is_disposable else 'out'} disposable"

    def give_up_a_disk(self):
        group = self.any_group(self.rented)
        words = self._change_machine(group, is_disposable=True)
        return Move(words, gives_up=tuple(group.nodes), changes_machines=True)

    def forbidden_change(self):
        """It stands in the file for this move only."""
        file = copy.deepcopy(self.file)
        group = self.any_group([group for group in file.groups if group.is_rented])
        words = self._change_machine(group, is_disposable=False)
        return Move(words, file, outcome="refused", refusal="disposable: true")

    def new_machine(self):
        nodes = self.any_group(self.rented).nodes
        key = self.draw(st.sampled_from(list(nodes)))
        words = f"--replace the machine of {nodes[key]}"
        return Move(words, node=nodes[key], gives_up=(key,), changes_machines=True)

    def change_count(self):
        group = max(self.rented, key=lambda group: group.count)
        group = group if self.is_grown else self.any_group(self.rented)
        group.count = 3 - group.count
        return Move(f"set the count of {group.name} to {group.count}", changes_machines=True)

    def change_state(self):
        group = max(self.file.groups, key=lambda group: group.is_parked)
        group = group if self.is_parked else self.any_group()
        group.is_parked = not group.is_parked
        return Move(f"write state: {'parked' if group.is_parked else 'running'} in {group.name}")

    def cloud_changes(self):
        changes = [self.give_up_a_disk, self.change_count] if self.rented else []
        changes += [self.new_machine] if self.rented and self.is_sound else []
        return changes + ([] if self.is_broken else [self.change_state])

    # Rules.

    @move(times=2)
    def edit(self):
        self.make(self.harmless_edit())

    @move(times=2, when=lambda self: self.rented)
    def respell(self):
        group = self.any_group(self.rented)
        ways = {"respells_gpu": "respell the gpu"}
        ways |= {} if group.has_other_image else {"writes_image": "write or drop the default image"}
        ways |= (
            {"allows_second_gpu": "add or drop a second gpu"} if group.provider == "vast" else {}
        )
        way = self.pick(list(ways))
        setattr(group, way, not getattr(group, way))
        self.make(Move(f"{ways[way]} of {group.name}"))

    @move(when=lambda self: self.can_be_refused)
    def lose_unasked(self):
        self.make(self.forbidden_change())

    @move(when=lambda self: self.rented)
    def lose_asked(self):
        self.make(self.give_up_a_disk())

    @move(when=lambda self: self.rented)
    def scale(self):
        self.make(self.change_count())

    @move(times=2)
    def rename_on_the_node(self):
        self.make(self.rename_work())

    @move(times=2, when=lambda self: self.is_sound and not self.is_broken)
    def rename_in_the_state(self):
        what = self.pick(["stack", "group", *["group alone"] * bool(self.rented)])
        if what == "stack":
            self.file.stack = next_name(self.file.stack)
            self.make(Move(f"pulumi stack rename {self.file.stack}"))
        elif what == "group":
            self.make(self.rename_group())
        else:
            file = copy.deepcopy(self.file)
            group = self.any_group([group for group in file.groups if group.is_rented])
            words = f"rename {group.name} without renamed_from"
            group.renamed_from, group.name = "", next_name(group.name)
            self.make(Move(words, file, outcome="refused", refusal="renamed_from"))

    @move(times=2, when=lambda self: not (self.is_broken or self.is_parked))
    def fail(self):
        group = self.any_group()
        faults = {
            "a failing step": "",
            "a model that does not exist": stack_file.ABSENT,
            "a model whose weights give 404": stack_file.WITHOUT_WEIGHTS,
            "an engine that does not start": stack_file.FATAL,
        }
        fault = self.pick(list(faults))
        group.bad_model, group.has_bad_step = faults[fault], not faults[fault]
        words = f"give {group.name} {fault}"
        if group.bad_model and self.pick(["as it is", "renamed"]) == "renamed":
            group.engine, words = next_name(group.engine), f"{words}, in a renamed engine"
        self.make(Move(words))

    @move(when=lambda self: self.rented and self.is_sound)
    def replace_a_machine(self):
        self.make(self.new_machine())

    @move(times=3)
    def replace_anything_else(self):
        self.make(Move("--replace", replace=self.draw(st.integers(0, 99))))

    @move(times=2)
    def target(self):
        changes = [self.harmless_edit, self.rename_work]
        changes += [self.forbidden_change] if self.can_be_refused else []
        made = self.one_of(*changes)
        words = f"{made.words}, with --target"
        self.make(made, words=words, outcome="any", target=self.draw(st.integers(0, 99)))

    @move(times=2, when=lambda self: self.is_sound and not (self.is_parked or self.parked_node))
    def park(self):
        if not self.is_broken and self.pick(["by an edit", "by command"]) == "by an edit":
            self.make(self.change_state())
        else:
            self.parked_node = self.draw(st.sampled_from([*self.any_group().nodes.values()]))
            words = f"gpunode park {self.parked_node}"
            self.make(Move(words, command="park", node=self.parked_node))

    @move(times=2, when=lambda self: self.rented)
    def lose_a_reply(self):
        made = self.one_of(*self.cloud_changes())
        # Parking takes one call, and a new machine on Hyperstack several.
        calls = 1 + bool(made.gives_up)
        calls += 2 * (made.changes_machines and self.rented[0].provider == "hyperstack")
        call = self.draw(st.integers(1, calls))
        self.make(
            made, words=f"{made.words}, and lose reply {call}", outcome="any", lost_reply=call
        )

    @move(times=3)
    def kill(self):
        changes = [self.harmless_edit, self.rename_work, *self.cloud_changes()]
        changes += [self.rename_group] if self.is_sound and not self.is_broken else []
        made = self.one_of(*changes)
        event = self.draw(st.integers(1, 20 if made.gives_up or self.is_grown else 4))
        self.make(
            made, words=f"{made.words}, and kill at event {event}", outcome="any", kill_at=event
        )

    @move(times=0)
    def take_back(self):
        """Ends all that is unusual in one `up`, but first resumes what `gpunode park` parked."""
        if self.parked_node in [name for name, _ in self.file.nodes.values()]:
            # It applies edits only if steps are pending, so the rest takes another move.
            is_all = self.is_applied and not (self.is_parked or self.is_grown)
            node, self.parked_node = self.parked_node if is_all else "", ""
            words, outcome = f"gpunode resume {node}".strip(), "works" if is_all else "any"
            self.make(Move(words, command="resume", node=node, outcome=outcome))
            return
        undone = ["take the failing change back"] if self.is_broken else []
        for group in self.file.groups:
            group.bad_model, group.has_bad_step = "", False
        undone += [self.change_state().words] if self.is_parked else []
        undone += [self.change_count().words] if self.is_grown else []
        self.make(Move(", and ".join(undone) or "up again"))
