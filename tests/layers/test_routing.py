from tests.layers.cases import Case

CASES = [
    Case("Concat", [(2, 1, 3), (2, 4, 3), (2, 2, 3)]),
    Case("Concat", [(2, 3)], name="one-bottom"),
    Case("Slice", [(2, 3, 6)], "slice_param { axis: -1 slice_point: [1, 4] }", tops=3),
    Case("Slice", [(2, 3)], name="one-top"),
    Case("Flatten", [(2, 3, 2)]),
    Case("Reshape", [(2, 6)], "reshape_param { shape { dim: [0, -1, 2] } }"),
    Case("Crop", [(2, 4, 5), (1, 2, 3)], "crop_param { axis: 1 offset: [2, 1] }"),
    Case("Tile", [(2, 3, 2)], "tile_param { tiles: 3 }"),
    Case("Parameter", [], "parameter_param { shape { dim: [2, 3] } }", accumulates=False),
    Case("Silence", [(2, 3), (4,)], tops=0),
]
