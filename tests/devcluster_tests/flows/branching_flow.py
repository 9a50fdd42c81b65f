from flytekit import conditional, task, workflow


@task
def same(value: int) -> int:
    return value


@workflow
def choose(value: int) -> int:
    return conditional("sign").if_(value > 0).then(same(value=value)).else_().fail("negative")
