//! A map from names to files, as the manifest holds it. A large one is split into pages, so that setting one name
//! writes one page.

use std::collections::BTreeMap;

use rpds::RedBlackTreeMapSync;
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
    /// Each page, with the least name that it may hold. That of the first page is empty.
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

    /// Takes in a change to `name` in `all`, which has every entry, and makes the new pages durable.
    pub(super) fn update<T>(
        &mut self,
        folder: &Folder,
        name: &str,
        all: &RedBlackTreeMapSync<String, T>,
        file: impl Fn(&T) -> &Stored,
    ) -> Result<()> {
        let mut pages = if let Index::Paged(pages) = self { pages.clone() } else { vec![] };
        let after = pages.partition_point(|(least, _)| least.as_str() <= name);
        let at = after.saturating_sub(1);
        let least = pages.get(at).map(|(least, _)| least.clone()).unwrap_or_default();
        let in_page =
            all.range(least.clone()..).take_while(|(name, _)| pages.get(after).is_none_or(|next| **name < next.0));
        let entries: Entries = in_page.map(|(name, value)| (name.clone(), file(value).clone())).collect();
        if pages.is_empty() && entries.len() <= PAGE_NAMES {
            *self = Index::Inline(entries);
            return Ok(());
        }
        pages.splice(at..after, write_pages(folder, &least, &entries)?);
        *self = Index::Paged(pages);
        folder.sync(self.pages())
    }
}

impl Default for Index {
    fn default() -> Index {
        Index::Inline(Entries::new())
    }
}

/// Writes the entries of one page. If they are too many, it splits them into pages that are about half full.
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
        let (mut index, mut all) = (Index::default(), RedBlackTreeMapSync::new_sync());
        for bytes in 0..500 {
            let name = random.u32(..600).to_string();
            match random.u8(..5) {
                0 => _ = all.remove_mut(&name),
                _ => all.insert_mut(name.clone(), Stored { bytes, ..Stored::default() }),
            }
            index.update(&folder, &name, &all, |file| file).unwrap();
        }
        let plain: Entries = all.iter().map(|(name, file)| (name.clone(), file.clone())).collect();
        let index: Index = serde_json::from_str(&serde_json::to_string(&index).unwrap()).unwrap();
        assert!(index.pages().count() > 2);
        assert_eq!(index.read(&folder).unwrap(), plain);
    }
}
