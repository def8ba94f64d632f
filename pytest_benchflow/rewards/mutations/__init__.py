"""Ways to change the oracle's work, in order to test a verifier. Nothing here touches a sandbox.

- `edits.py`: a file that the oracle changed, and an edit to it
- `damage.py`: the edits that should make the work wrong, with `code_damage.py` and `data_damage.py`
- `order.py`: the seeded order in which they are tried
- `harmless.py`: the edits that should leave it right
"""
