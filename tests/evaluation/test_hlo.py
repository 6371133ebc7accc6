"""The compilers' tests rest on this reader, so it must see the faults that they look for."""

import jax
import jax.numpy as jnp

from specdec_jax.evaluation.compile.hlo import Collective, Program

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
  ROOT %w = (s32[]) while(%p), body=%body, metadata={op_name="jit(run)/steps/while"}
}
"""


def test_it_finds_collectives_in_what_a_loop_calls():
    inside = [Collective("all-reduce", "f32[8]", 1), Collective("all-gather", "f32[8,4096]", 1)]
    assert Program(GATHERING).contents().collectives == inside
    assert len(Program(GATHERING.replace("steps", "other")).contents().collectives) == 3


def test_it_counts_an_inner_loops_launches_on_each_trip_and_sees_a_copied_cache():
    def body(carry):
        cache, place = carry
        inner = jax.lax.fori_loop(0, trips, lambda _, x: jnp.sin(x), cache[0])
        return (jnp.cos(cache) if copying else cache).at[place].set(inner) * scale, place + 1

    @jax.named_scope("steps")
    def loop(cache):
        return jax.lax.while_loop(lambda c: c[1] < cache[0, 0], lambda c: body(c), (cache, 0))

    programs = []
    for trips, copying, scale in [(3, False, 1), (5, False, 1), (3, True, 2)]:  # noqa: B007
        compiled = jax.jit(lambda c: loop(c), donate_argnums=0).lower(jnp.ones((7, 9))).compile()
        programs.append(Program(compiled.as_text()))
    few, many, _ = (len(list(program.launched())) for program in programs)
    assert many >= few + 2
    assert programs[2].copies([(9, 1, 7)]) > programs[0].copies([(9, 1, 7)])
    assert programs[2].copies([(9, 9)]) == 0


def test_it_finds_an_inner_loop_and_a_callback_in_a_real_program():
    def body(rows):
        jax.debug.print("{}", rows)
        with jax.named_scope("rows"):
            return jax.lax.map(jnp.sin, rows) + rows

    loop = jax.named_scope("steps")(
        lambda rows: jax.lax.while_loop(lambda r: r.sum() < 9, body, rows)
    )
    found = Program(jax.jit(loop).lower(jnp.ones(5)).compile().as_text()).contents()
    assert [name.endswith("/rows/while") for name in found.loops] == [True]
    assert found.host_callbacks == 1


def test_it_sees_a_weight_that_a_step_converts_and_pads():
    converting = """HloModule m

%widened (p: bf16[500,64]) -> f32[512,64] {
  %c = f32[500,64]{1,0} convert(%p)
  ROOT %p = f32[512,64]{1,0} pad(%c, %zero)
}

ENTRY %main (p: bf16[500,64]) -> f32[512,64] {
  %f = f32[512,64]{1,0} fusion(%p), kind=kLoop, calls=%widened
  ROOT %d = f32[512,64]{1,0} dot(%f, %x)
}
"""
    assert Program(converting).weight_copies([(64, 500)]) == 1
    assert Program(converting).weight_copies([(64, 400)]) == 0
