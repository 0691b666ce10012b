//! A local folder or an S3 prefix behind one synchronous interface: inboxes are listed and read through it, and
//! stores are published to it and followed from it.

mod folder;
mod location;
mod object;
mod ranges;
mod s3;
mod s3_client;
mod s3_error;
mod task;

use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use folder::Folder;
pub use location::Location;
pub use object::{BucketError, Listing, Object, Pointer};
use s3::S3;

use crate::system::{Step, step};

/// A folder or an S3 prefix. Clones share their connections. Every method but the constructors blocks.
#[derive(Clone, Debug)]
pub struct Bucket {
    kind: Arc<Kind>,
    /// What comes before each path that it lists, since it lies that far inside an inbox's layout.
    at: Arc<str>,
}

impl Bucket {
    /// Reads `DIR` or `s3://BUCKET/PREFIX`, with any options, touching neither disk nor network.
    pub fn open(location: &str) -> Result<Bucket, BucketError> {
        Bucket::new(location, None)
    }

    /// Like `open`, with the endpoint, region and credentials of `client`, and none from the environment.
    pub fn with_client(location: &str, client: &aws_sdk_s3::Client) -> Result<Bucket, BucketError> {
        Bucket::new(location, Some(client))
    }

    pub fn is_folder(&self) -> bool {
        matches!(*self.kind, Kind::Folder(_))
    }

    /// The folders of an inbox's layout that lie above it. It is empty, or ends in `/`.
    pub fn at(&self) -> &str {
        &self.at
    }

    pub fn list(&self) -> Result<Listing, BucketError> {
        let listing = self.call(Folder::list, S3::list);
        let mut listing = listing.map_err(|cause| BucketError::new(self, cause))?;
        listing.objects.iter_mut().for_each(|object| object.path.insert_str(0, &self.at));
        listing.objects.sort_unstable_by(|a, b| a.path.cmp(&b.path));
        Ok(listing)
    }

    /// Like `list`, for a writer: a folder that its first upload will make is empty.
    pub fn list_if_there(&self) -> Result<Listing, BucketError> {
        match &*self.kind {
            Kind::Folder(folder) if folder.is_missing() => Ok(Listing::default()),
            _ => self.list(),
        }
    }

    /// Like `list_if_there`, for one folder at the root.
    pub fn list_folder(&self, name: &str) -> Result<Vec<Object>, BucketError> {
        let kind = match &*self.kind {
            Kind::Folder(folder) => Kind::Folder(folder.inner(name)),
            Kind::S3(s3) => Kind::S3(s3.inner(name)),
        };
        let inner = Bucket { kind: Arc::new(kind), at: Arc::default() };
        let Listing { objects, unreadable } = inner.list_if_there()?;
        if let Some(cause) = unreadable.first() {
            return Err(BucketError::new(inner, cause));
        }
        Ok(objects.into_iter().map(|object| Object { path: format!("{name}/{}", object.path), ..object }).collect())
    }

    /// The present version of one object, if there is one.
    pub fn find(&self, path: &str) -> Result<Option<Object>, BucketError> {
        let found = self.on(path, |folder| folder.find(path), |s3| s3.find(path))?;
        Ok(found.map(|object| Object { path: format!("{}{path}", self.at), ..object }))
    }

    /// Streams exactly the listed version of an object. If that cannot be done, a read fails before the last byte
    /// is handed over, and so does every read after it. For an archived object the error's kind is `ResourceBusy`.
    pub fn read(&self, object: &Object) -> io::Result<Box<dyn Read + Send>> {
        self.read_range(object, 0..object.size)
    }

    /// The same for some of its bytes, which must lie inside it.
    pub fn read_range(&self, object: &Object, range: Range<u64>) -> io::Result<Box<dyn Read + Send>> {
        let object = &Object { path: object.path[self.at.len()..].to_owned(), ..object.clone() };
        self.call(
            |folder| Ok(Box::new(folder.read(object, &range)?) as _),
            |s3| Ok(Box::new(s3.read(object, &range)?) as _),
        )
    }

    /// Stores the whole of a file. The object appears complete or not at all.
    pub fn upload(&self, path: &str, file: &File) -> Result<(), BucketError> {
        self.on(path, |folder| folder.upload(path, file), |s3| s3.upload(path, file))
    }

    /// Removes an object. One that is not there is no error.
    pub fn delete(&self, path: &str) -> Result<(), BucketError> {
        self.on(path, |folder| folder.delete(path), |s3| s3.delete(path))
    }

    /// Reads a pointer, if it has been created.
    pub fn pointer(&self, path: &str) -> Result<Option<Pointer>, BucketError> {
        self.on(path, |folder| folder.pointer(path), |s3| s3.pointer(path))
    }

    /// Writes a pointer if it still is `expected`, or creates it if none is expected and there is none. Gives `None`
    /// when another writer got there first. After an error the write may have happened, and the same call is safe
    /// to make again: finding `bytes` already there counts as having written them.
    pub fn swap(&self, path: &str, expected: Option<&Pointer>, bytes: &[u8]) -> Result<Option<Pointer>, BucketError> {
        match self.on(path, |folder| folder.swap(path, expected, bytes), |s3| s3.swap(path, expected, bytes))? {
            Some(version) => Ok(Some(Pointer { bytes: bytes.to_vec(), version })),
            None => Ok(self.pointer(path)?.filter(|found| found.bytes == bytes)),
        }
    }

    fn new(location: &str, client: Option<&aws_sdk_s3::Client>) -> Result<Bucket, BucketError> {
        let is_scheme = |text: &str| text.bytes().all(|byte| byte.is_ascii_alphanumeric());
        let wrong = |cause: &str| BucketError::new(format!("{location:?}"), cause);
        let Location { place, at, access } = Location::parse(location).map_err(|cause| wrong(&cause))?;
        let kind = match place.split_once("://") {
            Some((scheme, rest)) if scheme.eq_ignore_ascii_case("s3") => S3::new(rest, access, client).map(Kind::S3),
            Some((scheme, _)) if is_scheme(scheme) => Err("give a folder or s3://BUCKET/PREFIX"),
            _ if place.is_empty() => Err("the location is empty; give a folder or s3://BUCKET/PREFIX"),
            _ => Ok(Kind::Folder(Folder::new(place))),
        };
        Ok(Bucket { kind: Arc::new(kind.map_err(wrong)?), at: at.into() })
    }

    /// Does one thing to the object at `path`, which must stay under the root, and names the object in any error.
    fn on<T>(
        &self,
        path: &str,
        in_folder: impl FnOnce(&Folder) -> io::Result<T>,
        in_s3: impl Fn(&S3) -> io::Result<T>,
    ) -> Result<T, BucketError> {
        let result = match path.split('/').any(|part| matches!(part, "" | "." | "..")) {
            true => Err(io::Error::other("this is not a path inside the bucket")),
            false => self.call(in_folder, in_s3),
        };
        result.map_err(|cause| BucketError::new(format!("{self}/{path}"), cause))
    }

    /// The two steps let a test fail a call before it is made, or lose its answer.
    fn call<T>(
        &self,
        in_folder: impl FnOnce(&Folder) -> io::Result<T>,
        in_s3: impl Fn(&S3) -> io::Result<T>,
    ) -> io::Result<T> {
        let location = PathBuf::from(self.to_string());
        step(Step::Call, &location)?;
        let result = match &*self.kind {
            Kind::Folder(folder) => in_folder(folder),
            Kind::S3(s3) => s3.in_its_region(in_s3),
        };
        step(Step::Answer, &location).and(result)
    }
}

impl fmt::Display for Bucket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &*self.kind {
            Kind::Folder(folder) => folder.fmt(f),
            Kind::S3(s3) => s3.fmt(f),
        }
    }
}

#[derive(Debug)]
enum Kind {
    Folder(Folder),
    S3(S3),
}
