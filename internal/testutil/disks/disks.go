// Package disks injects faults into the data folders of nodes that run as processes: it flips bits, rolls a folder back, and makes
// a disk hang or fill up. The last two need root. Without it they skip the test, or fail it in CI.
package disks

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/remotedram/remotedram/internal/testutil/check"
)

// Damage has the paths of the files in which [DamageValues] has flipped a bit.
type Damage []string

// DamageValues flips a bit in each value that has a file in a data folder. The folder's node may be running.
func DamageValues(t testing.TB, folder string) (damage Damage) {
	t.Helper()
	files, err := filepath.Glob(folder + "/values/*/*")
	check.Must(t, err)
	for _, file := range files {
		flipped, err := flipMiddleBit(file)
		check.Must(t, err)
		if flipped {
			damage = append(damage, file)
		}
	}
	if len(damage) == 0 {
		t.Fatalf("%s has no value to damage", folder)
	}
	return damage
}

// flipMiddleBit changes a file in place. It leaves out a file that a running node has just removed, or has not yet written to.
func flipMiddleBit(path string) (flipped bool, _ error) {
	file, err := os.OpenFile(path, os.O_RDWR, 0)
	if errors.Is(err, fs.ErrNotExist) {
		return false, nil
	} else if err != nil {
		return false, err
	}
	defer file.Close()
	stat, err := file.Stat()
	if err != nil || stat.Size() == 0 {
		return false, err
	}
	middle := make([]byte, 1)
	if _, err := file.ReadAt(middle, stat.Size()/2); err != nil {
		return false, err
	}
	middle[0] ^= 1
	_, err = file.WriteAt(middle, stat.Size()/2)
	return err == nil, err
}

// Gone reports whether the node has removed all the damaged files. It gives a repaired value a new file.
func (d Damage) Gone() bool {
	return !slices.ContainsFunc(d, func(file string) bool {
		_, err := os.Stat(file)
		return err == nil
	})
}

// Snapshot copies a folder that nothing is writing to. The returned function replaces the folder with the copy.
func Snapshot(t testing.TB, folder string) (rollBack func()) {
	t.Helper()
	copied := t.TempDir()
	check.Must(t, os.CopyFS(copied, os.DirFS(folder)))
	return func() {
		check.Must(t, os.RemoveAll(folder))
		check.Must(t, os.Rename(copied, folder))
	}
}

// HangValues makes every open of a value's file in a data folder block, until release is called or the test ends. It registers
// with fanotify to approve each open, and never answers.
func HangValues(t testing.TB, folder string) (release func()) {
	t.Helper()
	fd, err := unix.FanotifyInit(unix.FAN_CLASS_CONTENT|unix.FAN_CLOEXEC, unix.O_RDONLY)
	if errors.Is(err, unix.EPERM) && os.Getenv("CI") == "" {
		t.Skip("it takes CAP_SYS_ADMIN to hold up another process's files")
	}
	check.Must(t, err)
	watcher := os.NewFile(uintptr(fd), "fanotify")
	release = func() { _ = watcher.Close() }
	t.Cleanup(release)
	subfolders, err := filepath.Glob(folder + "/values/*")
	check.Must(t, err)
	if len(subfolders) == 0 {
		t.Fatalf("%s has no value's file", folder)
	}
	for _, subfolder := range subfolders {
		check.Must(t, unix.FanotifyMark(fd, unix.FAN_MARK_ADD, unix.FAN_OPEN_PERM|unix.FAN_EVENT_ON_CHILD, unix.AT_FDCWD, subfolder))
	}
	return release
}

// WithOwnDisk returns command, changed so that it finds an empty file system of size bytes at dir. Only that process has the
// mount, so it cannot outlive the test. Others reach it through [PathIn].
func WithOwnDisk(t testing.TB, command *exec.Cmd, dir string, size int) *exec.Cmd {
	t.Helper()
	if os.Geteuid() != 0 && os.Getenv("CI") == "" {
		t.Skip("a mount takes root")
	}
	const script = `mount -t tmpfs -o "size=$1" none "$2" && shift 2 && exec "$@"`
	mounted := exec.Command("/bin/sh", append([]string{"-c", script, "sh", fmt.Sprint(size), dir}, command.Args...)...)
	mounted.Env = command.Env
	mounted.SysProcAttr = &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNS}
	return mounted
}

// PathIn returns the path by which this process reaches a path of another one, which may have mounts of its own.
func PathIn(pid int, path string) string { return fmt.Sprint("/proc/", pid, "/root", path) }

// Fill takes all the free space of the file system that [WithOwnDisk] has given a process at dir, until free is called.
func Fill(t testing.TB, pid int, dir string) (free func()) {
	t.Helper()
	var stat unix.Statfs_t
	check.Must(t, unix.Statfs(PathIn(pid, dir), &stat))
	if stat.Type != unix.TMPFS_MAGIC {
		t.Fatalf("%s is on a file system that others use too", dir)
	}
	file, err := os.Create(PathIn(pid, dir+"/filler"))
	check.Must(t, err)
	defer file.Close()
	zeros := make([]byte, 1<<20)
	for written := 0; err == nil && written <= int(stat.Blocks)*int(stat.Bsize); written += len(zeros) {
		_, err = file.Write(zeros)
	}
	if !errors.Is(err, syscall.ENOSPC) {
		t.Fatalf("%s did not fill up: %v", dir, err)
	}
	return func() { check.Must(t, os.Remove(file.Name())) }
}
