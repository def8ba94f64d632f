#!/bin/bash
reward=0
if cd /app && [ -d logs ]; then reward=1; fi
echo $reward > /logs/verifier/reward.txt
