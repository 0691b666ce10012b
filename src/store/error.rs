//! What can go wrong with stored data. Each error names its file.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use crate::model::Environment;

pub type Result<T, E = StoreError> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("cannot {action} {}: {cause}", path.display())]
    Io { action: &'static str, path: PathBuf, cause: io::Error },
    #[error("there is not enough memory or address space to open {}; give segmentd more", path.display())]
    NoMemory { path: PathBuf },
    #[error("{} is damaged: {why}", path.display())]
    Damaged { path: PathBuf, why: String },
    #[error("{} has store format {found}, and this segmentd reads up to format {known}; use a newer segmentd", path.display())]
    Newer { path: PathBuf, found: u32, known: u32 },
    #[error("another segmentd is using the data folder {}; stop it, or give this one its own", path.display())]
    Locked { path: PathBuf },
    #[error("{} holds {} data, but the settings say {}; use another data folder", path.display(), stored.name(), wanted.name())]
    Environment { path: PathBuf, stored: Environment, wanted: Environment },
    #[error(
        "the opt-outs cannot be read, so nothing is served; restore the data folder from a backup, or in a fleet empty it: {0}"
    )]
    OptOuts(Box<StoreError>),
    #[error("an earlier write has yet to be published")]
    Unpublished,
}

impl StoreError {
    pub(super) fn damaged(path: &Path, why: impl ToString) -> StoreError {
        StoreError::Damaged { path: path.to_owned(), why: why.to_string() }
    }

    /// Whether a file is gone or spoiled. Any other failure, such as a lack of memory, may pass.
    pub fn is_loss(&self) -> bool {
        match self {
            StoreError::Io { cause, .. } => cause.kind() == ErrorKind::NotFound,
            other => matches!(other, StoreError::Damaged { .. }),
        }
    }

    /// Tells whether a failure to read a file is the file's fault. If so it is returned as `Ok`, for the caller to mark
    /// the file as damaged. A lack of memory is no file's fault, and is returned as `Err`.
    pub(super) fn blame_file(self) -> Result<StoreError> {
        if matches!(self, StoreError::NoMemory { .. }) { Err(self) } else { Ok(self) }
    }

    /// Adds that the file is one of the opt-outs', without which nothing is served. A lack of memory is left as it is.
    pub(super) fn of_opt_outs(self) -> StoreError {
        match self.blame_file() {
            Ok(error) => StoreError::OptOuts(error.into()),
            Err(no_memory) => no_memory,
        }
    }

    pub(super) fn is_disk_full(&self) -> bool {
        let is_full = |cause: &io::Error| matches!(cause.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded);
        matches!(self, StoreError::Io { cause, .. } if is_full(cause))
    }
}

/// Gives an I/O error its action and path, so that it reads "cannot {action} {path}: …".
pub(super) trait At<T> {
    fn at(self, action: &'static str, path: &Path) -> Result<T>;
}

impl<T, E: Into<io::Error>> At<T> for Result<T, E> {
    fn at(self, action: &'static str, path: &Path) -> Result<T> {
        self.map_err(Into::into).map_err(|cause| match cause.kind() {
            ErrorKind::OutOfMemory => StoreError::NoMemory { path: path.to_owned() },
            _ => StoreError::Io { action, path: path.to_owned(), cause },
        })
    }
}
