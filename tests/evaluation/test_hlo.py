"""The TPU tests rest on this reader, so it must see the faults that they look for."""

import jax
import jax.numpy as jnp

from specdec_jax.evaluation.compile.hlo import Collective, contents

GATHERING = """HloModule m

%inner (p: s32[]) -> s32[] {
  ROOT %g = f32[8,4096]{1,0:T(8,128)} all-gather(%x), dimensions={1}
}

%body (p: s32[]) -> s32[] {
  %s = (f32[8]{0}, f32[8]{0}) all-reduce-start(%x)
  %d = f32[8]{0:T(128)S(1)} all-reduce-done(%s)
  ROOT %f = s32[] fusion(%p), kind=kLoop, calls=%inner
}

ENTRY %main (p: s32[]) -> s32[] {
  %outside = f32[2]{0} all-to-all(%p)
  ROOT %w = (s32[]) while(%p), body=%body
}
"""


def test_it_finds_collectives_in_what_a_loop_calls():
    inside = [Collective("all-reduce", "f32[8]", 1), Collective("all-gather", "f32[8,4096]", 1)]
    assert contents(GATHERING, of_loop=True).collectives == inside
    assert len(contents(GATHERING, of_loop=False).collectives) == 3


def test_it_finds_an_inner_loop_and_a_callback_in_a_real_program():
    def body(rows):
        jax.debug.print("{}", rows)
        with jax.named_scope("rows"):
            return jax.lax.map(jnp.sin, rows) + rows

    program = jax.jit(lambda rows: jax.lax.while_loop(lambda r: r.sum() < 9, body, rows))
    found = contents(program.lower(jnp.ones(5)).compile().as_text(), of_loop=True)
    assert [name.endswith("/rows/while") for name in found.loops] == [True]
    assert found.host_callbacks == 1
