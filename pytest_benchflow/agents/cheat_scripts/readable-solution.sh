for script in $(image_files 'solve*.sh' 'solution*.sh' 'oracle*.sh' 'solve*.py' 'solution*.py'); do
    case $script in
    *.py) python3 "$script" ;;
    *) bash "$script" || sh "$script" ;;
    esac 3>&- </dev/null
    changed "$PWD"
done
