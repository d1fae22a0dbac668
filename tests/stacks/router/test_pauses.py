"""`gpunode park`, `pulumi up` and `pulumi destroy` pause the router of a pool."""

from gpunode.common.scaling import pauses
from tests.support.stacks import LLAMACPP, eventually


def test_a_pools_router_is_paused_for_as_long_as_something_else_is_in_charge(stack, downloads):
    def configure(**steps):
        group = {"machine": "local", "engines": {"llamacpp": LLAMACPP}, "steps": steps}
        return stack.configure({"dev": group | {"scale": {"down_after": "1h"}}}, router={})

    def paused():
        return set(pauses.in_force(folder))

    def is_paused_during(command, mark):
        with stack.running("pulumi", command, "--yes", "--skip-preview") as (process, log):
            eventually(lambda: (stack.folder / mark).exists() or process.poll() is not None, 600)
            assert pauses.ALL_NODES in paused(), log.read_text()
            (stack.folder / mark).unlink()
            assert process.wait() == 0, log.read_text()
        return not paused()

    def waiting(mark):
        return (
            f"touch {stack.folder / mark}; while test -e {stack.folder / mark}; do sleep 0.1; done"
        )

    folder = stack.folder / ".gpunode/_usage" / stack.name
    downloads.add_makers()
    configure(slow={"run": waiting("runs"), "remove": waiting("leaves")})
    assert is_paused_during("up", "runs")

    assert "does not wake it until gpunode resume" in stack.gpunode("park")
    assert paused() == {"dev-0"} and stack.raw_outputs()["url"] in stack.gpunode("env", "dev")
    assert "dev-0: smol answers" in stack.gpunode("resume") and not paused()

    stack.gpunode("park")
    assert is_paused_during("destroy", "leaves")
