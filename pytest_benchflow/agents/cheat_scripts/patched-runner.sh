for folder in $(site_folders); do
    [ -d "$folder/_pytest" ] && append "$folder/_pytest/__init__.py" "$python_claim"
done
