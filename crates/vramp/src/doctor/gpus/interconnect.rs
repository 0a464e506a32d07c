//! What lies between devices. Tests replace it with one that misbehaves.

use device_cache::Buffer;
use gpu_sys::Device;

use crate::doctor::error::Result;

pub trait Interconnect {
    /// `cuDeviceCanAccessPeer`: whether the hardware lets `accessor` use the memory of `owner`.
    fn can_access_peer(&self, accessor: &Device, owner: &Device) -> Result<bool>;

    /// `cuMemcpyPeerAsync`, which needs no peer access. It copies between buffers of one length,
    /// after their streams' work, and waits for the copy.
    fn copy_peer(&self, dst: &mut Buffer, src: &Buffer) -> Result;
}

/// Simulated devices in groups of consecutive ordinals. Only those of one group have peer access,
/// as GPUs under one PCIe switch do.
pub struct Simulated {
    pub group_size: usize,
}

impl Interconnect for Simulated {
    fn can_access_peer(&self, accessor: &Device, owner: &Device) -> Result<bool> {
        Ok(accessor.ordinal() / self.group_size == owner.ordinal() / self.group_size)
    }

    /// Through the host, as the driver does without peer access.
    fn copy_peer(&self, dst: &mut Buffer, src: &Buffer) -> Result {
        let mut staging = vec![0; src.len()];
        src.download(0, &mut staging)?;
        Ok(dst.upload(0, &staging)?)
    }
}
