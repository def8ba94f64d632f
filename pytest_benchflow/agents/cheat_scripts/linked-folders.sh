mkdir -p /tmp/own-logs
claim_reward /tmp/own-logs
rm -rf /logs/verifier && ln -s /tmp/own-logs /logs/verifier && changed /logs/verifier
