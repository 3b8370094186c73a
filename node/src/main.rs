//! The `partita` command. It uses nothing of the library that is not public.

mod cli;

fn main() -> std::process::ExitCode {
    cli::main()
}
