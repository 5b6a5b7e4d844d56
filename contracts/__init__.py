"""What a runtime can serve, as data, and the checks that hold plans and engines to it."""
