//! The `partita` command. It uses nothing of the library that is not public.

mod cli;
#[cfg(feature = "server")]
mod server;
mod styles;

fn main() -> std::process::ExitCode {
    cli::main()
}
