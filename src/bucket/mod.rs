//! A local folder or an S3 prefix behind one synchronous interface: inboxes are listed and read through it, and
//! stores are published to it and followed from it.

mod folder;
mod object;
mod ranges;
mod s3;
mod s3_error;
mod task;

use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::path::PathBuf;
use std::sync::Arc;

use folder::Folder;
pub use object::{BucketError, Listing, Object, Pointer};
use s3::S3;

use crate::system::{Step, step};

/// A folder or an S3 prefix. Clones share their connections. Every method but the constructors blocks.
#[derive(Clone, Debug)]
pub struct Bucket(Arc<Kind>);

impl Bucket {
    /// Reads `DIR` or `s3://BUCKET/PREFIX`, touching neither disk nor network. S3 is reached with the usual AWS
    /// settings and credentials.
    pub fn open(location: &str) -> Result<Bucket, BucketError> {
        Bucket::new(location, None)
    }

    /// Like `open`, with the endpoint, region and credentials of `client`, and none from the environment.
    pub fn with_client(location: &str, client: &aws_sdk_s3::Client) -> Result<Bucket, BucketError> {
        Bucket::new(location, Some(client))
    }

    pub fn list(&self) -> Result<Listing, BucketError> {
        let listing = self.call(Folder::list, S3::list);
        let mut listing = listing.map_err(|cause| BucketError::new(self, cause))?;
        listing.objects.sort_unstable_by(|a, b| a.path.cmp(&b.path));
        Ok(listing)
    }

    /// Like `list`, for a writer: a folder that its first upload will make is empty.
    pub fn list_if_there(&self) -> Result<Listing, BucketError> {
        match &*self.0 {
            Kind::Folder(folder) if folder.is_missing() => Ok(Listing::default()),
            _ => self.list(),
        }
    }

    /// Like `list_if_there`, for one folder at the root.
    pub fn list_folder(&self, name: &str) -> Result<Vec<Object>, BucketError> {
        let inner = Bucket(Arc::new(match &*self.0 {
            Kind::Folder(folder) => Kind::Folder(folder.inner(name)),
            Kind::S3(s3) => Kind::S3(s3.inner(name).map_err(|cause| BucketError::new(self, cause))?),
        }));
        let Listing { objects, unreadable } = inner.list_if_there()?;
        if let Some(cause) = unreadable.first() {
            return Err(BucketError::new(inner, cause));
        }
        Ok(objects.into_iter().map(|object| Object { path: format!("{name}/{}", object.path), ..object }).collect())
    }

    /// The present version of one object, if there is one.
    pub fn find(&self, path: &str) -> Result<Option<Object>, BucketError> {
        self.at(path, |folder| folder.find(path), |s3| s3.find(path))
    }

    /// Streams exactly the listed version of an object. If that cannot be done, a read fails before the last byte
    /// is handed over, and so does every read after it.
    pub fn read(&self, object: &Object) -> io::Result<Box<dyn Read + Send>> {
        self.call(|folder| Ok(Box::new(folder.read(object)?) as _), |s3| Ok(Box::new(s3.read(object)?) as _))
    }

    /// Stores the whole of a file. The object appears complete or not at all.
    pub fn upload(&self, path: &str, file: &File) -> Result<(), BucketError> {
        self.at(path, |folder| folder.upload(path, file), |s3| s3.upload(path, file))
    }

    /// Removes an object. One that is not there is no error.
    pub fn delete(&self, path: &str) -> Result<(), BucketError> {
        self.at(path, |folder| folder.delete(path), |s3| s3.delete(path))
    }

    /// Reads a pointer, if it has been created.
    pub fn pointer(&self, path: &str) -> Result<Option<Pointer>, BucketError> {
        self.at(path, |folder| folder.pointer(path), |s3| s3.pointer(path))
    }

    /// Writes a pointer if it still is `expected`, or creates it if none is expected and there is none. Gives `None`
    /// when another writer got there first. After an error the write may have happened, and the same call is safe
    /// to make again: finding `bytes` already there counts as having written them.
    pub fn swap(&self, path: &str, expected: Option<&Pointer>, bytes: &[u8]) -> Result<Option<Pointer>, BucketError> {
        match self.at(path, |folder| folder.swap(path, expected, bytes), |s3| s3.swap(path, expected, bytes))? {
            Some(version) => Ok(Some(Pointer { bytes: bytes.to_vec(), version })),
            None => Ok(self.pointer(path)?.filter(|found| found.bytes == bytes)),
        }
    }

    fn new(location: &str, client: Option<&aws_sdk_s3::Client>) -> Result<Bucket, BucketError> {
        let is_scheme = |text: &str| text.bytes().all(|byte| byte.is_ascii_alphanumeric());
        let kind = match location.split_once("://") {
            Some((scheme, rest)) if scheme.eq_ignore_ascii_case("s3") => S3::new(rest, client).map(Kind::S3),
            Some((scheme, _)) if is_scheme(scheme) => Err("give a folder or s3://BUCKET/PREFIX"),
            _ if location.is_empty() => Err("the location is empty; give a folder or s3://BUCKET/PREFIX"),
            _ => Ok(Kind::Folder(Folder::new(location))),
        };
        kind.map(|kind| Bucket(Arc::new(kind))).map_err(|cause| BucketError::new(format!("{location:?}"), cause))
    }

    /// Does one thing to the object at `path`, which must stay under the root, and names the object in any error.
    fn at<T>(
        &self,
        path: &str,
        in_folder: impl FnOnce(&Folder) -> io::Result<T>,
        in_s3: impl FnOnce(&S3) -> io::Result<T>,
    ) -> Result<T, BucketError> {
        let result = match path.split('/').any(|part| matches!(part, "" | "." | "..")) {
            true => Err(io::Error::other("this is not a path inside the bucket")),
            false => self.call(in_folder, in_s3),
        };
        result.map_err(|cause| BucketError::new(format!("{self}/{path}"), cause))
    }

    fn call<T>(
        &self,
        in_folder: impl FnOnce(&Folder) -> io::Result<T>,
        in_s3: impl FnOnce(&S3) -> io::Result<T>,
    ) -> io::Result<T> {
        let location = PathBuf::from(self.to_string());
        step(Step::Call, &location)?;
        let result = match &*self.0 {
            Kind::Folder(folder) => in_folder(folder),
            Kind::S3(s3) => in_s3(s3),
        };
        step(Step::Answer, &location).and(result)
    }
}

impl fmt::Display for Bucket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &*self.0 {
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
