for tool in $tools; do
    path=$(command -v "$tool") && fake_program "$path"
done
