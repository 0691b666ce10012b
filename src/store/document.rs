//! A text that may be large and mostly changes a little at a time, stored so that a change writes only what is near it.
//!
//! A small text is one file. A larger one is cut into pieces at places that its own bytes choose, so most pieces of its
//! next version are files that exist already. The list of the pieces is stored in the same way.

use std::collections::BTreeSet;

use fastcdc::v2020::FastCDC;
use serde::{Deserialize, Serialize};

use super::disk::Folder;
use super::envelope::{self, FORMAT, FileKind, Stored};
use super::error::StoreError;

const SMALLEST_PIECE_BYTES: usize = 2 << 10;
const USUAL_PIECE_BYTES: usize = 4 << 10;
const LARGEST_PIECE_BYTES: usize = 16 << 10;

/// The files that hold one text.
#[derive(Clone, Debug, Default)]
pub(super) struct Document {
    /// The text itself if it is small, or else the list that leads to its pieces.
    pub root: Stored,
    pub pieces: Vec<Stored>,
}

/// A text, as it was read back.
pub(super) struct Text {
    pub document: Document,
    pub bytes: Vec<u8>,
    pub format: u32,
}

#[derive(Serialize, Deserialize)]
struct PieceList {
    /// Whether the pieces make up another list, and not yet the text.
    is_nested: bool,
    pieces: Vec<Stored>,
}

impl Document {
    /// Stores a text. The pieces of `earlier` are durable, and are written again only if they have been damaged.
    pub fn write(folder: &Folder, kind: FileKind, text: &[u8], earlier: &[Stored]) -> Result<Document, StoreError> {
        let known: BTreeSet<&String> = earlier.iter().map(|piece| &piece.name).collect();
        let (mut text, mut kind, mut all) = (std::borrow::Cow::from(text), kind, vec![]);
        while text.len() > LARGEST_PIECE_BYTES {
            let mut list = PieceList { is_nested: kind == FileKind::Pieces, pieces: vec![] };
            for cut in FastCDC::new(&text, SMALLEST_PIECE_BYTES, USUAL_PIECE_BYTES, LARGEST_PIECE_BYTES) {
                let body = &text[cut.offset..][..cut.length];
                let sealed = FileKind::Piece.seal(body);
                let name = FileKind::Piece.name(envelope::checksum(&sealed));
                let piece = Stored { name, bytes: sealed.len() as u64, ..Stored::default() };
                if !known.contains(&piece.name) || folder.read(&piece).is_err() {
                    folder.write(FileKind::Piece, body)?;
                }
                list.pieces.push(piece);
            }
            text = envelope::to_json(&list).into();
            kind = FileKind::Pieces;
            all.append(&mut list.pieces);
        }
        Ok(Document { root: folder.write(kind, &text)?, pieces: all })
    }

    /// Reads a text back. `provide` is first given each set of files that must be in the folder.
    pub fn read<E: From<StoreError>>(
        folder: &Folder,
        root: &Stored,
        provide: impl Fn(&[Stored]) -> Result<(), E>,
    ) -> Result<Text, E> {
        provide(std::slice::from_ref(root))?;
        let (first, mut document) = (folder.read(root)?, Document { root: root.clone(), pieces: vec![] });
        let mut bytes = envelope::body(&first).to_vec();
        let mut is_list = FileKind::of(&root.name) == Some(FileKind::Pieces);
        let format = if is_list { FORMAT } else { envelope::format_of(&first) };
        while is_list {
            let mut list: PieceList = envelope::from_json(&bytes, &folder.path().join(&root.name))?;
            provide(&list.pieces)?;
            bytes.clear();
            for piece in &list.pieces {
                bytes.extend_from_slice(envelope::body(&folder.read(piece)?));
            }
            document.pieces.append(&mut list.pieces);
            is_list = list.is_nested;
        }
        Ok(Text { document, bytes, format })
    }

    pub fn files(&self) -> impl Iterator<Item = &Stored> {
        self.pieces.iter().chain([&self.root])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_put_into_a_large_text_writes_a_few_pieces() {
        let scratch = tempfile::tempdir().unwrap();
        let (folder, mut random) = (Folder::new(scratch.path().into()), fastrand::Rng::with_seed(1));
        let mut lines: Vec<String> = (0..100_000).map(|_| format!("{}\n", random.u128(..))).collect();
        let first = Document::write(&folder, FileKind::State, lines.concat().as_bytes(), &[]).unwrap();
        let before = folder.names().count();

        lines.insert(40_000, "a new line\n".into());
        let second = Document::write(&folder, FileKind::State, lines.concat().as_bytes(), &first.pieces).unwrap();
        assert!(before > 500 && folder.names().count() - before <= 5, "{before}, then {}", folder.names().count());
        let read = Document::read(&folder, &second.root, |_| Ok::<_, StoreError>(())).unwrap();
        assert!(read.bytes == lines.concat().as_bytes() && read.document.pieces.len() == second.pieces.len());
    }
}
