"""The stored form of a recipe."""

from dataclasses import fields

from tessera.encoder.recipe import Recipe, build_recipe


def test_to_dict_has_the_stored_keys_and_covers_every_field():
    stored = build_recipe("best", 7, "plain").to_dict()
    assert stored == {"name": "plain", "effort": "best", "state_bits": 10, "stripe_cells": 64, "drift": True, "seed": 7}
    assert len(stored) == len(fields(Recipe))  # a field that is left out would not reach the encoder's identity
