"""The registration of built-in checks."""

from pathlib import Path

import pytest

from flytekitplugins.multigpu.health.checks import catalogue


def test_every_check_in_the_package_is_registered_and_no_other():
    files = Path(catalogue.__file__).parent.glob("*.py")
    written = {f"{catalogue.__package__}.{file.stem}" for file in files if "\ndef check(" in file.read_text()}
    assert {check.module for check in catalogue.BUILT_IN} == written


def test_a_registration_without_its_module_is_refused():
    with pytest.raises(ImportError, match="fan-speed has no module fan_speed"):
        catalogue._built_in("fan-speed", "fan_speed", "host")


def test_what_is_repeated_when():
    state = ["gpu-present", "gpu-recovery", "gpu-ecc", "gpu-remapping", "gpu-throttling", "nvlink"]
    host = ["infiniband", "disk"]
    assert [check.name for check in catalogue.DURING_THE_RUN] == [*state, *host]
    assert [check.name for check in catalogue.AT_ROUND_END] == ["gpu-memory", *state]
    assert [check.name for check in catalogue.after_a_failure(thorough=False)] == host
    assert [check.name for check in catalogue.after_a_failure(thorough=True)] == [*state, "matmul", "gpu-copy", *host]


def test_a_job_is_spared_the_checks_of_what_it_does_not_use():
    def left_out(launcher, pods):
        return {check.name for check in set(catalogue.BUILT_IN) - set(catalogue.for_job(launcher, pods))}

    assert left_out("horovod", 2) == set()
    assert left_out("torch", 1) == {"horovod", "nccl-network"}
    assert left_out("single", 1) == {"horovod", "nccl-network", "matmul", "gpu-copy", "triton"}
