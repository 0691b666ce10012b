//! Compares two versions of a shared map.

use std::sync::Arc;

use rpds::RedBlackTreeMapSync as Map;

/// The names whose values have been added, replaced or removed. It walks both maps side by side.
pub(super) fn differing<T>(one: &Map<String, Arc<T>>, other: &Map<String, Arc<T>>) -> Vec<String> {
    if one.ptr_eq(other) {
        return vec![];
    }
    let (mut names, mut others) = (vec![], other.iter().peekable());
    for (name, value) in one {
        while let Some((removed, _)) = others.next_if(|(other, _)| *other < name) {
            names.push(removed.clone());
        }
        let namesake = others.next_if(|(other, _)| *other == name);
        if !namesake.is_some_and(|(_, other)| Arc::ptr_eq(value, other)) {
            names.push(name.clone());
        }
    }
    names.extend(others.map(|(removed, _)| removed.clone()));
    names
}
