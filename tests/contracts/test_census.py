from tessera.contracts.census import find_census_errors
from tessera.contracts.runtime import Target
from tessera.format.rungs import FP8, Rung


def test_the_census_names_each_kind_of_error():
    target = Target("torch", "streamed", "cpu")
    declared = {"a": Rung(FP8, 1024), "b": Rung(FP8, 1024)}
    streamed_routes, resident_routes = (
        set(Target("torch", mode, "cpu").get_allowed_routes("fp8")) for mode in ("streamed", "resident")
    )
    streamed = min(streamed_routes - resident_routes)
    resident = min(resident_routes - streamed_routes)
    valid_counts = {"a": {streamed: 1}, "b": {streamed: 2}}
    assert find_census_errors(declared, {"prefill": valid_counts, "decode": valid_counts}, target) == []
    assert find_census_errors(
        declared, {"prefill": valid_counts, "decode": {"a": {resident: 1}, "c": {streamed: 1}}}, target
    ) == [
        "c ran in decode, and is not declared",
        f"a took the undeclared route {resident} in decode",
        "b did not run in decode",
    ]
