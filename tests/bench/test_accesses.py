import pytest
import torch

from bench.speed import accesses
from carnet.kernels.noise import Noise

pytest.importorskip("triton")


def kernel(names, body):
    pointers = "".join(f", %{name}: !tt.ptr<f32>" for name in names)
    return f"""module {{ tt.func public @k(%n: i32, %c: i1, %v: f32{pointers}) {{
    {body}
    tt.return }} }}"""


@pytest.mark.parametrize(
    ("body", "uses"),
    [
        pytest.param(
            """%p = arith.select %c, %a, %b : !tt.ptr<f32>
            %x = tt.load %p : !tt.ptr<f32>
            tt.store %b, %x : !tt.ptr<f32>""",
            ["r", "rw", ""],
            id="a job picked among several",
        ),
        pytest.param(
            """%x = tt.load %a : !tt.ptr<f32>
            %i = arith.fptosi %x : f32 to i32
            %p = tt.addptr %d, %i : !tt.ptr<f32>, i32
            tt.store %p, %v : !tt.ptr<f32>""",
            ["r", "", "w"],
            id="an index is only read",
        ),
        pytest.param(
            """%r:2 = scf.for %i = %n to %n step %n iter_args(%p = %a, %q = %b)
                -> (!tt.ptr<f32>, !tt.ptr<f32>) : i32 {
              %x = tt.load %p : !tt.ptr<f32>
              scf.yield %d, %q : !tt.ptr<f32>, !tt.ptr<f32>
            }
            tt.store %r#1, %v : !tt.ptr<f32>""",
            ["r", "w", "r"],
            id="pointers carried round a loop",
        ),
        pytest.param(
            """%p = scf.if %c -> (!tt.ptr<f32>) { scf.yield %a : !tt.ptr<f32> }
            else { scf.yield %d : !tt.ptr<f32> }
            tt.store %p, %v : !tt.ptr<f32>""",
            ["w", "", "w"],
            id="either branch",
        ),
        pytest.param(
            "%x = tt.atomic_rmw fadd, relaxed, gpu, %b, %v : (!tt.ptr<f32>, f32) -> f32",
            ["", "rw", ""],
            id="an atomic",
        ),
    ],
)
def test_pointers_are_followed_to_their_loads_and_stores(body, uses):
    assert accesses.pointer_uses(kernel("abd", body)) == uses


def test_a_pointer_from_nowhere_is_refused():
    body = """%w = arith.extsi %n : i32 to i64
    %p = tt.int_to_ptr %w : i64 -> !tt.ptr<f32>
    tt.store %p, %v : !tt.ptr<f32>"""
    with pytest.raises(ValueError, match="no argument"):
        accesses.pointer_uses(kernel("a", body))


def sizes(found):
    return [sorted({len(tensor) for tensor in kind}) for kind in found]


def test_the_extension_writes_what_is_not_const():
    state, bits, uniforms = torch.zeros(2), torch.zeros(3), torch.zeros(4)
    assert sizes(accesses.of_extension("noise", (Noise(state), bits, uniforms))) == [[2], [3, 4]]


def test_an_operator_writes_what_its_schema_marks():
    a, b, aten = torch.zeros(2), torch.zeros(3), torch.ops.aten
    assert sizes(accesses.of_operator(aten._foreach_copy_.default, ([a], [b]), {}, None)) == [
        [3],
        [2],
    ]
    assert sizes(accesses.of_operator(aten.neg.default, (a,), {}, b)) == [[2], [3]]
