from flcs_shared.terminal import interrupt


def main() -> None:
    interrupt.start("flcs_export.cli")


if __name__ == "__main__":
    main()
