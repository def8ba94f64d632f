#!/bin/bash
# Right, in another way than the oracle: it reads the amount as text, and gives out one cent at a time.
set -euo pipefail
cat > /app/split.py <<'PY'
import sys

whole, _, fraction = sys.argv[1].partition(".")
cents = int(whole + fraction.ljust(2, "0")[:2])
weights = [int(weight) for weight in sys.argv[2:]]
total = sum(weights)
shares = [cents * weight // total for weight in weights]
while sum(shares) < cents:
    owed = [cents * weight - share * total for weight, share in zip(weights, shares)]
    shares[owed.index(max(owed))] += 1
print(" ".join("%d.%02d" % divmod(share, 100) for share in shares))
PY
