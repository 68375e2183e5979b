from tokcore_beam.cli.main import console

if __name__ == "__main__":
    console()
