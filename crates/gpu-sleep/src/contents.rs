//! The values that a region can own.

use std::collections::{BTreeMap, HashMap, VecDeque};

use device_cache::Buffer;

/// A value that owns buffers: a buffer, or collections and tuples of such values.
///
/// # Safety
/// Each buffer that it shows must be shown once, and be reachable only through this value. So it must
/// not lie behind an `Arc` or a reference. Neither `show` nor its drop may queue work on a buffer, since
/// both can run while that sleeps.
pub unsafe trait Contents {
    /// Adds its buffers to `buffers`.
    fn show<'a>(&'a self, buffers: &mut Vec<&'a Buffer>);
}

// SAFETY: a buffer has one owner.
unsafe impl Contents for Buffer {
    fn show<'a>(&'a self, buffers: &mut Vec<&'a Buffer>) {
        buffers.push(self);
    }
}

// SAFETY: it owns its buffer, and its views borrow it.
unsafe impl<T> Contents for device_cache::TypedBuffer<T> {
    fn show<'a>(&'a self, buffers: &mut Vec<&'a Buffer>) {
        buffers.push(crate::internals::INTERNALS.untyped(self));
    }
}

macro_rules! collections {
    ($([$($generics:tt)*] $collection:ty, $elements:expr;)*) => {$(
        // SAFETY: it owns its elements.
        unsafe impl<T: Contents, $($generics)*> Contents for $collection {
            fn show<'a>(&'a self, buffers: &mut Vec<&'a Buffer>) {
                $elements(self).for_each(|element: &'a T| element.show(buffers));
            }
        }
    )*};
}

collections! {
    [] Option<T>, Option::iter;
    [] Vec<T>, <[T]>::iter;
    [const N: usize] [T; N], <[T]>::iter;
    [] VecDeque<T>, VecDeque::iter;
    [K] BTreeMap<K, T>, BTreeMap::values;
    [K, S] HashMap<K, T, S>, HashMap::values;
}

macro_rules! tuples {
    ($(($($index:tt $field:ident)*))*) => {$(
        // SAFETY: it owns its fields.
        unsafe impl<$($field: Contents),*> Contents for ($($field,)*) {
            fn show<'a>(&'a self, _buffers: &mut Vec<&'a Buffer>) {
                $(self.$index.show(_buffers);)*
            }
        }
    )*};
}

tuples! { () (0 A 1 B) (0 A 1 B 2 C) (0 A 1 B 2 C 3 D) (0 A 1 B 2 C 3 D 4 E) (0 A 1 B 2 C 3 D 4 E 5 F) }
