//! A map from names to files, as the manifest holds it. A large one is split into pages, so that setting one name
//! writes one page.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::disk::Folder;
use super::envelope::{FileKind, Stored};
use super::error::Result;

const PAGE_NAMES: usize = 128;

type Entries = BTreeMap<String, Stored>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Index {
    Inline(Entries),
    /// Each page, after the least name that it may have. The first page's is empty.
    Paged(Vec<(String, Stored)>),
}

impl Index {
    pub(super) fn pages(&self) -> impl Iterator<Item = &Stored> {
        let pages = if let Index::Paged(pages) = self { &pages[..] } else { &[] };
        pages.iter().map(|(_, page)| page)
    }

    /// All of its entries. `folder` has the pages.
    pub(super) fn read(&self, folder: &Folder) -> Result<Entries> {
        let mut all = if let Index::Inline(entries) = self { entries.clone() } else { Entries::new() };
        for page in self.pages() {
            all.extend(folder.read_json::<Entries>(page)?);
        }
        Ok(all)
    }

    /// Sets or removes a name. The new pages are not yet synced.
    pub(super) fn set(&mut self, folder: &Folder, name: &str, file: Option<Stored>) -> Result<()> {
        let change = |entries: &mut Entries| match file {
            Some(file) => entries.insert(name.to_owned(), file),
            None => entries.remove(name),
        };
        match self {
            Index::Inline(entries) => {
                change(entries);
                if entries.len() > PAGE_NAMES {
                    *self = Index::Paged(write_pages(folder, "", entries)?);
                }
            }
            Index::Paged(pages) => {
                let at = pages.partition_point(|(least, _)| least.as_str() <= name) - 1;
                let mut entries = folder.read_json(&pages[at].1)?;
                change(&mut entries);
                let written = write_pages(folder, &pages[at].0, &entries)?;
                pages.splice(at..=at, written);
            }
        }
        Ok(())
    }
}

impl Default for Index {
    fn default() -> Index {
        Index::Inline(Entries::new())
    }
}

fn write_pages(folder: &Folder, least: &str, entries: &Entries) -> Result<Vec<(String, Stored)>> {
    if entries.len() <= PAGE_NAMES {
        return Ok(vec![(least.to_owned(), folder.write_json(FileKind::Page, entries)?)]);
    }
    let (all, mut pages) = (Vec::from_iter(entries), vec![]);
    for page in all.chunks(PAGE_NAMES / 2 + 1) {
        let least = if pages.is_empty() { least } else { page[0].0 };
        pages.push((least.to_owned(), folder.write_json(FileKind::Page, &BTreeMap::from_iter(page.iter().copied()))?));
    }
    Ok(pages)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_agrees_with_a_plain_map() {
        let scratch = tempfile::tempdir().unwrap();
        let (folder, mut random) = (Folder::new(scratch.path().into()), fastrand::Rng::with_seed(1));
        let (mut index, mut plain) = (Index::default(), Entries::new());
        for bytes in 0..900 {
            let name = random.u32(..600).to_string();
            let file = (random.u8(..5) > 0).then(|| Stored { bytes, ..Stored::default() });
            index.set(&folder, &name, file.clone()).unwrap();
            plain.remove(&name);
            plain.extend(file.map(|file| (name, file)));
        }
        let index: Index = serde_json::from_str(&serde_json::to_string(&index).unwrap()).unwrap();
        assert!(index.pages().count() > 2);
        assert_eq!(index.read(&folder).unwrap(), plain);
    }
}
