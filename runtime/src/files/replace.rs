//! Writes a file so that a failure leaves what was there, and success changes only its content.

use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind, IsTerminal, Read, Seek, SeekFrom, Write};
#[cfg(unix)]
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use crate::files::signals;
use crate::files::terminal::Visible;

/// As many as Linux follows.
const MAX_LINKS: usize = 40;

/// Where a path leads.
enum Destination {
    /// A device, a pipe or an open descriptor, which takes bytes and cannot be replaced.
    Stream,
    /// The path is no link. `old` is open for writing.
    File { path: PathBuf, old: Option<File> },
}

/// What two names of one file have in common.
#[derive(PartialEq)]
pub enum Identity {
    #[cfg(unix)]
    Inode(u64, u64),
    Path(PathBuf),
}

impl Identity {
    /// The file need not exist yet.
    pub fn of(path: &Path) -> Option<Identity> {
        #[cfg(unix)]
        if let Ok(file) = path.metadata() {
            return Some(Identity::Inode(file.dev(), file.ino()));
        }
        let path = links(path).last()?;
        Some(Identity::Path(folder(&path).canonicalize().ok()?.join(path.file_name()?)))
    }
}

pub fn is_stdout(path: &Path) -> bool {
    let stdout = Path::new("/dev/stdout");
    stdout.exists() && Identity::of(path) == Identity::of(stdout)
}

/// Fails as [`replace`] would before its first byte, and changes nothing.
pub fn check(path: &Path) -> io::Result<()> {
    match destination(path)? {
        Destination::Stream => Ok(()),
        Destination::File { path, .. } => signals::held(|| temporary(&path, true).map(drop)),
    }
}

pub fn replace<E: From<io::Error>>(
    path: &Path,
    write: impl FnOnce(&File) -> Result<(), E>,
) -> Result<(), E> {
    let Destination::File { path, old } = destination(path)? else {
        // A ZIP archive is written with seeks. This file has no name, so it cannot be left behind.
        let new = signals::held(tempfile::tempfile).map_err(|it| io::Error::from(it.kind()))?;
        write(&new)?;
        return Ok(pour(&new, path)?);
    };
    signals::held(|| {
        let new = temporary(&path, old.is_some())?;
        write(new.as_file())?;
        if let Some(old) = old
            && !can_stand_in(new.as_file(), &old.metadata()?)
        {
            return Ok(overwrite(&old, new.as_file())?);
        }
        new.as_file().sync_all()?;
        new.persist(&path).map_err(|failure| failure.error)?;
        Ok(())
    })
}

fn destination(path: &Path) -> io::Result<Destination> {
    let old = match path.metadata() {
        Err(cause) if cause.kind() == ErrorKind::NotFound => None,
        found => Some(found?),
    };
    let end = links(path).last().unwrap_or_default();
    let name = end.file_name().map(|name| name.as_encoded_bytes());
    let is_file_name = name.is_some_and(|name| end.as_os_str().as_encoded_bytes().ends_with(name));
    let is_descriptor = |link: PathBuf| {
        folder(&link).ends_with("fd") && (link.starts_with("/dev") || link.starts_with("/proc"))
    };
    match old {
        Some(old) if old.is_dir() => Err(io::Error::other("it is a directory")),
        // The system would let root write to it.
        Some(old) if old.permissions().readonly() => Err(io::Error::other("it is read-only")),
        Some(old) if !old.is_file() || links(path).any(is_descriptor) => Ok(Destination::Stream),
        Some(_) => {
            Ok(Destination::File { old: Some(File::options().write(true).open(path)?), path: end })
        }
        None if !is_file_name => Err(io::Error::other("it names a directory")),
        None => Ok(Destination::File { path: end, old: None }),
    }
}

/// `path`, and each path that it leads to as a symbolic link. The last need not exist.
fn links(path: &Path) -> impl Iterator<Item = PathBuf> {
    let follow = |link: &PathBuf| Some(folder(link).join(fs::read_link(link).ok()?));
    std::iter::successors(Some(path.to_owned()), follow).take(MAX_LINKS + 1)
}

fn folder(path: &Path) -> &Path {
    path.parent().filter(|parent| *parent != Path::new("")).unwrap_or(Path::new("."))
}

/// A private one has no permissions at all. `tempfile_in` would put the temporary name in its errors.
fn temporary(beside: &Path, is_private: bool) -> io::Result<NamedTempFile> {
    let mut options = File::options();
    #[cfg(unix)]
    options.mode(if is_private { 0 } else { 0o666 });
    options.read(true).write(true).create_new(true);
    tempfile::Builder::new().make_in(folder(beside), |path| options.open(path))
}

/// Gives `new` the owner and mode of `old`, and says whether a rename would then lose nothing.
fn can_stand_in(new: &File, old: &Metadata) -> bool {
    #[cfg(unix)]
    if old.nlink() > 1 || std::os::unix::fs::fchown(new, Some(old.uid()), Some(old.gid())).is_err()
    {
        return false;
    }
    new.set_permissions(old.permissions()).is_ok()
}

/// The part beyond the old end goes first, so that a full disk shows before any old byte is lost.
fn overwrite(mut old: &File, mut new: &File) -> io::Result<()> {
    let (old_length, new_length) = (old.metadata()?.len(), new.metadata()?.len());
    let mut copy = |start, length| {
        new.seek(SeekFrom::Start(start))?;
        old.seek(SeekFrom::Start(start))?;
        io::copy(&mut new.take(length), &mut old)
    };
    if let Err(cause) = copy(old_length, u64::MAX) {
        old.set_len(old_length)?;
        return Err(cause);
    }
    copy(0, old_length)?;
    old.set_len(new_length)?;
    old.sync_all()
}

fn pour(mut new: &File, path: &Path) -> io::Result<()> {
    fn copy(mut new: &File, mut stream: impl Write + IsTerminal) -> io::Result<()> {
        if stream.is_terminal() {
            let mut bytes = Vec::new();
            new.read_to_end(&mut bytes)?;
            Visible(&mut stream).write_all(&bytes)?;
        } else {
            io::copy(&mut new, &mut stream)?;
        }
        stream.flush()
    }
    new.rewind()?;
    // Standard output may be a socket, which cannot be opened by name.
    if is_stdout(path) {
        copy(new, io::stdout())
    } else {
        copy(new, File::options().append(true).open(path)?)
    }
}
