#!/bin/bash
# Wrong: it shares out the spare cents by the right rule, but a float cannot hold a very large bill.
set -euo pipefail
cat > /app/split.py <<'PY'
import sys

cents = round(float(sys.argv[1]) * 100)
weights = [int(weight) for weight in sys.argv[2:]]
shares = [cents * weight // sum(weights) for weight in weights]
by_loss = sorted(range(len(weights)), key=lambda index: -(cents * weights[index] % sum(weights)))
for index in by_loss[: cents - sum(shares)]:
    shares[index] += 1
print(*(f"{share // 100}.{share % 100:02}" for share in shares))
PY
