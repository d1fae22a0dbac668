"""The base class by which each kind of resource says how it is made, read, changed and deleted."""

import abc
from collections.abc import Mapping
from typing import ClassVar, Generic, TypeVar, cast

from gpunode.common import urls
from gpunode.state.resources.base import Inputs, context_of

In = TypeVar("In", bound=Inputs)  # what the program declares
Stored = TypeVar("Stored", bound=Inputs)  # the same with the outputs


class Lifecycle(abc.ABC, Generic[In, Stored]):
    """Properties arrive as plain values. In `check` and `changes`, a new input may be unknown."""

    OUTPUTS: ClassVar[tuple[str, ...]] = ()
    SECRET_OUTPUTS: ClassVar[tuple[str, ...]] = ()
    # Pulumi serializes the whole state around every operation, so a kind that each node has
    # declares only these inputs. The others are handed over, and `shown` picks those to store.
    # An input that may hold a user's secret Output must be declared and shown, to stay encrypted.
    DECLARED: ClassVar[tuple[str, ...] | None] = None
    SECRET_INPUTS: ClassVar[tuple[str, ...]] = ()  # of those handed over; they are never shown
    COMPARED: ClassVar[tuple[str, ...]] = ()  # inputs whose change means an update
    REPLACED_BY: ClassVar[tuple[str, ...]] = ()  # and those of them that mean a replacement
    DELETE_FIRST: ClassVar[bool] = True
    NOT_REPLACEABLE: ClassVar[str] = ""  # what `pulumi up --replace` would lose, if anything

    def secrets(self) -> tuple[str, ...]:
        """Names the outputs that Pulumi cannot tell to be secret by an input of the same name."""
        return (*self.SECRET_OUTPUTS, *self.SECRET_INPUTS)

    def inputs(self, props: Stored) -> In:
        outputs = (*self.OUTPUTS, *self.SECRET_OUTPUTS)
        return cast(In, {key: value for key, value in props.items() if key not in outputs})

    def shown(self, inputs: In) -> Mapping[str, object]:
        """Returns the inputs that the state and a preview's diff have. The outputs have all."""
        return inputs

    def upgraded(self, olds: Stored) -> Stored:
        """Returns properties that an earlier release stored as this one would store them."""
        return olds

    def changes(self, olds: Stored, news: In) -> list[str]:
        """Names what needs an update. Pulumi asks one resource at a time, so use no network."""
        changed = [key for key in self.COMPARED if olds.get(key) != news.get(key)]
        # Only an update rewrites what release 0.1.0 stored in the clear.
        if urls.are_exposed(context_of(olds)) and not urls.are_exposed(context_of(news)):
            changed.append("context")
        return changed

    def replacements(self, olds: In | Stored, news: In) -> list[str]:
        """Names the inputs whose change needs a new resource."""
        return [key for key in self.REPLACED_BY if olds.get(key) != news.get(key)]

    def identity(self, props: In) -> str | None:
        """Returns a name that two resources share if they stand for one thing.

        That is so after `--replace`. The old one is then not deleted, which would undo the new one.
        """
        return None

    def check(self, olds: In | None, news: In) -> None:
        """Sees the inputs in every preview and `up`, and may refuse them. Use no network."""
        return

    @abc.abstractmethod
    def create(self, news: In) -> Stored:
        """Makes the resource. It must be safe to repeat, since the `up` after a kill does that."""

    def read(self, olds: Stored) -> Stored | None:
        """Returns the resource as it is now. None means that it is gone for certain."""
        return olds

    def update(self, olds: Stored, news: In) -> Stored:
        return self.create(news)

    def delete(self, olds: Stored) -> None:
        return


class Record(Lifecycle[In, In]):
    """The lifecycle of a resource that makes nothing. It is only there to be in the state."""

    def create(self, news: In) -> In:
        return news
