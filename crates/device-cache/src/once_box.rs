//! A box that can be set once through a shared reference, and costs its owner no atomic operation.

use std::marker::PhantomData;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, Ordering};

/// The pointer is null or from `Box::into_raw`, and changes again only through `&mut self`.
pub(crate) struct OnceBox<T>(AtomicPtr<T>, PhantomData<std::sync::OnceLock<Box<T>>>);

impl<T> OnceBox<T> {
    #[inline(always)]
    pub fn empty() -> Self {
        Self(AtomicPtr::new(null_mut()), PhantomData)
    }

    pub fn new(value: Box<T>) -> Self {
        Self(AtomicPtr::new(Box::into_raw(value)), PhantomData)
    }

    #[inline(always)]
    pub fn get(&self) -> Option<&T> {
        // SAFETY: the box lives for as long as `self` is borrowed.
        unsafe { self.0.load(Ordering::Acquire).as_ref() }
    }

    #[inline(always)]
    pub fn get_mut(&mut self) -> Option<&mut T> {
        // SAFETY: as above, and nothing else borrows it.
        unsafe { self.0.get_mut().as_mut() }
    }

    pub fn get_or_init(&self, make: impl FnOnce() -> T) -> &T {
        if self.get().is_none() {
            let mut new = Self::new(Box::new(make()));
            let ptr = new.0.get_mut();
            if self
                .0
                .compare_exchange(null_mut(), *ptr, Ordering::AcqRel, Ordering::Acquire)
                .is_ok()
            {
                *ptr = null_mut();
            }
        }
        self.get().expect("some thread has set it")
    }

    #[inline(always)]
    pub fn take(&mut self) -> Option<Box<T>> {
        let ptr = std::mem::replace(self.0.get_mut(), null_mut());
        // SAFETY: `self` no longer owns the box.
        (!ptr.is_null()).then(|| unsafe { Box::from_raw(ptr) })
    }
}

impl<T> Drop for OnceBox<T> {
    #[inline(always)]
    fn drop(&mut self) {
        drop(self.take());
    }
}
