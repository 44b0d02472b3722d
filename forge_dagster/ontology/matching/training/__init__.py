"""Estimates a model's weights from unlabelled records, and corrects them by the pairs that people have decided.

Start with `trainer`, which runs these steps:

1. `sample` compares pairs, and groups them by how they agree.
2. `mixture` finds the matches among them by expectation maximisation (EM). Where only one property can tell, `anchors`
   gives it a lower bound to hold on to.
3. `calibration` fits the bits that scoring adds up to the probabilities that EM found, and then to people's labels.

As usual, `m` is how the matches are distributed over a field's levels, and `u` the same for pairs that are no match.
Nothing here is random: the same records and labels give the same weights.
"""
