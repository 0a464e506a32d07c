use crate::events::{self, Observer, Reclaimer};

/// Sets the process's one observer, or with null removes it. Calls under way may still use the last.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_set_observer(observer: Observer) {
    events::set_observer(observer);
}

/// Sets the process's one reclaimer, in the same way.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_set_reclaimer(reclaimer: Reclaimer) {
    events::set_reclaimer(reclaimer);
}
