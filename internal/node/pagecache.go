package node

import (
	"fmt"
	"os"
	"path/filepath"

	"github.com/zeebo/xxh3"

	"github.com/remotedram/remotedram/internal/base/host"
)

// After a crash, the store relies on files that it wrote and did not sync, if the kernel's page cache still has them.
// A reboot empties that cache. So can a failed disk, because the kernel drops the pages that it could not write, and the file
// system may be mounted afresh. The data folder cannot record its own failure, so the node notes that in the user's state folder.

// pageCacheID returns a text that changes whenever unsynced writes to the data folder may have been lost, or "" if that cannot be known.
func (n *Node) pageCacheID() string {
	boot, err := host.BootID()
	if err != nil {
		return ""
	}
	// There is no note unless the disk has failed, or where no node could write one.
	lastFailed, _ := os.ReadFile(n.failureNotePath())
	return fmt.Sprintf("%016x", xxh3.Hash(append(boot, lastFailed...)))
}

// noteDiskFailure gives later runs on the data folder another [Node.pageCacheID].
func (n *Node) noteDiskFailure() {
	path := n.failureNotePath()
	err := os.MkdirAll(filepath.Dir(path), 0o700)
	if err == nil {
		err = os.WriteFile(path, []byte(n.id().String()), 0o600)
	}
	if err != nil {
		n.config.Logger.Error("could not note that the disk has failed; reboot this machine before the node next uses the data folder", "error", err)
	}
}

// failureNotePath names the file with the last incarnation whose disk failed. Machines may share a home, so it depends
// on the machine too. It returns "" if the user has no state folder.
func (n *Node) failureNotePath() string {
	state := n.config.Membership.StateDir
	if state == "" {
		return ""
	}
	folder, _ := filepath.Abs(n.config.Store.Dir) // the folder cannot be opened either if this fails
	return filepath.Join(state, fmt.Sprintf("disk-failure-%016x", xxh3.HashString(host.ID()+folder)))
}
