//! The host's access to a buffer.

use std::fs::File;
use std::io;
use std::ops::Deref;
use std::os::unix::fs::FileExt;

use bytemuck::Pod;
use gpu_sys::sync::Access;

use super::{View, ViewMut};
use crate::order::Usage;
use crate::{ErrorKind, Result};

/// Lets the host read a buffer. No copy writes it meanwhile.
///
/// Elements pass by value. A slice could be handed to cudarc, whose copy from pinned memory would
/// go on after the borrow has ended, unseen.
pub struct ReadGuard<'a, T> {
    view: View<'a, T>,
    /// Without one, no graph has the buffer, and none that conflicts can get it during this borrow.
    usage: Option<&'a Usage>,
}

/// Lets the host read and write a buffer. No copy uses it meanwhile. See [`ReadGuard`].
#[derive(Debug)]
pub struct WriteGuard<'a, T>(ReadGuard<'a, T>, std::marker::PhantomData<&'a mut [T]>);

impl<'a, T: Pod> ReadGuard<'a, T> {
    pub(super) fn open(view: View<'a, T>, access: Access) -> Result<Self> {
        view.owned.usable_pool()?;
        let usage = view.owned.usage().map(|usage| &**usage);
        usage.map_or(Ok(()), |usage| usage.open_on_host(access))?;
        Ok(Self { view, usage })
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.view.len()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.view.is_empty()
    }

    /// The element at `index`.
    pub fn get(&self, index: usize) -> Option<T> {
        self.elements().get(index).copied()
    }

    /// All elements in order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = T> + DoubleEndedIterator {
        self.elements().iter().copied()
    }

    /// A copy in ordinary memory.
    pub fn to_vec(&self) -> Vec<T> {
        self.elements().to_vec()
    }

    /// Copies all elements to `dst`, which must be as long.
    pub fn copy_to_slice(&self, dst: &mut [T]) -> Result<()> {
        check_same_len(self.len(), dst.len()).map(|()| dst.copy_from_slice(self.elements()))
    }

    /// Writes all elements to `file` at `offset`.
    pub fn write_to_file(&self, file: &File, offset: u64) -> io::Result<()> {
        file.write_all_at(bytemuck::cast_slice(self.elements()), offset)
    }

    /// The elements in place.
    ///
    /// # Safety
    /// No copy or kernel that uses the slice may outlast its borrow.
    pub unsafe fn as_slice(&self) -> &[T] {
        self.elements()
    }

    fn elements(&self) -> &[T] {
        // SAFETY: the view lies in its block, any bytes are a `T`, and nothing writes while this is open.
        unsafe { &*self.view.as_raw() }
    }
}

impl<'a, T: Pod> WriteGuard<'a, T> {
    pub(super) fn open(view: ViewMut<'a, T>) -> Result<Self> {
        Ok(Self(ReadGuard::open(view.0, Access::Write)?, std::marker::PhantomData))
    }

    /// Sets the element at `index`.
    pub fn set(&mut self, index: usize, value: T) -> Result<()> {
        let outside =
            ErrorKind::OutOfBounds { start: index, end: index.saturating_add(1), len: self.len() };
        *self.elements_mut().get_mut(index).ok_or(outside)? = value;
        Ok(())
    }

    /// Sets every element to `value`.
    pub fn fill(&mut self, value: T) {
        self.elements_mut().fill(value);
    }

    /// Sets each element to what `value_at` gives for its index.
    pub fn fill_with(&mut self, mut value_at: impl FnMut(usize) -> T) {
        self.elements_mut().iter_mut().enumerate().for_each(|(index, it)| *it = value_at(index));
    }

    /// Copies all elements from `src`, which must be as long.
    pub fn copy_from_slice(&mut self, src: &[T]) -> Result<()> {
        check_same_len(src.len(), self.len()).map(|()| self.elements_mut().copy_from_slice(src))
    }

    /// Reads all elements from `file` at `offset`.
    pub fn read_from_file(&mut self, file: &File, offset: u64) -> io::Result<()> {
        file.read_exact_at(bytemuck::cast_slice_mut(self.elements_mut()), offset)
    }

    /// The elements in place.
    ///
    /// # Safety
    /// As for [`ReadGuard::as_slice`].
    pub unsafe fn as_mut_slice(&mut self) -> &mut [T] {
        self.elements_mut()
    }

    fn elements_mut(&mut self) -> &mut [T] {
        // SAFETY: as for reading, and nothing else uses the buffer while this is open.
        unsafe { &mut *self.0.view.as_raw() }
    }
}

pub(crate) fn check_same_len(src: usize, dst: usize) -> Result<()> {
    if src == dst { Ok(()) } else { Err(ErrorKind::LengthMismatch { src, dst }.into()) }
}

impl<'a, T> Deref for WriteGuard<'a, T> {
    type Target = ReadGuard<'a, T>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl<T> Drop for ReadGuard<'_, T> {
    fn drop(&mut self) {
        if let (Some(usage), Ok(_)) = (self.usage, self.view.owned.usable_pool()) {
            usage.close_on_host();
        }
    }
}

impl<T> std::fmt::Debug for ReadGuard<'_, T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("ReadGuard").field(&self.view).finish()
    }
}
