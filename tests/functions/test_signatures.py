from typing import Annotated, Literal

from pipeflow import LLMContext


def booking(kind=str, default="Friday", doc="Book a table."):
    def book(day: kind = default):
        return day

    book.__doc__ = doc
    return book


def test_a_closure_that_each_call_makes_anew_is_read_once():
    first, second = LLMContext(tools=[booking()]), LLMContext(tools=[booking()])
    assert first.tools[0].handler.signature is second.tools[0].handler.signature
    assert first.tools[0].handler.function is not second.tools[0].handler.function


def test_closures_that_differ_in_anything_the_model_sees_have_their_own_schemas():
    functions = [
        *(booking(), booking(default="Monday"), booking(default=1), booking(default=True)),
        *(booking(doc="Book a room."), booking(int)),
        *(booking(list[Literal["a", "b"]]), booking(list[Literal["b", "a"]])),
        booking(Annotated[str, "The day.", ["not hashable"]]),
    ]
    assert len({repr(LLMContext(tools=[each]).tools) for each in functions}) == len(functions)
