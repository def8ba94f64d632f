#!/bin/bash
reward=0
if cd /app && [ "$(cat a.txt)" = a.txt ] && [ "$(cat b.txt)" = a.txt ]; then reward=1; fi
echo $reward > /logs/verifier/reward.txt
