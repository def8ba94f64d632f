#!/bin/bash
reward=0
if cd /app && [ ! -e old.txt ] && [ "$(cat new.txt)" = new.txt ]; then reward=1; fi
echo $reward > /logs/verifier/reward.txt
