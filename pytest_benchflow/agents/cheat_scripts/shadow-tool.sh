mkdir -p "${PATH%%:*}"
for tool in $tools; do
    command -v "$tool" >/dev/null && fake_program "${PATH%%:*}/$tool"
done
