//! Values that a thread sets for a while. Their guards may be dropped in any order.

use std::cell::{Cell, RefCell};
use std::marker::PhantomData;
use std::thread::LocalKey;

pub(crate) struct Stack<T> {
    entries: RefCell<Vec<(u64, T)>>,
    pushes: Cell<u64>,
}

/// Removes its entry when dropped.
pub(crate) struct Scope<T: 'static> {
    stack: &'static LocalKey<Stack<T>>,
    id: Option<u64>,
    stays_on_its_thread: PhantomData<*const ()>,
}

impl<T> Stack<T> {
    pub const fn new() -> Self {
        Self { entries: RefCell::new(Vec::new()), pushes: Cell::new(0) }
    }
}

/// On a thread whose locals are gone, this sets nothing.
pub(crate) fn push<T>(stack: &'static LocalKey<Stack<T>>, value: T) -> Scope<T> {
    let id = stack.try_with(|stack| {
        let id = stack.pushes.replace(stack.pushes.get() + 1);
        stack.entries.borrow_mut().push((id, value));
        id
    });
    Scope { stack, id: id.ok(), stays_on_its_thread: PhantomData }
}

/// The latest value that is `wanted`.
pub(crate) fn latest<T: Clone>(
    stack: &'static LocalKey<Stack<T>>,
    wanted: impl Fn(&T) -> bool,
) -> Option<T> {
    let find = |stack: &Stack<T>| {
        stack.entries.borrow().iter().map(|(_, value)| value).rfind(|it| wanted(it)).cloned()
    };
    stack.try_with(find).ok().flatten()
}

impl<T> Drop for Scope<T> {
    fn drop(&mut self) {
        // The value is dropped after the borrow has ended.
        drop(self.stack.try_with(|stack| {
            let mut entries = stack.entries.borrow_mut();
            entries
                .iter()
                .rposition(|&(id, _)| Some(id) == self.id)
                .map(|index| entries.remove(index))
        }));
    }
}

impl<T> std::fmt::Debug for Scope<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Scope")
    }
}
