package dist

import (
	"debug/elf"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

var glibc = regexp.MustCompile(`^(ld-linux.*|lib(c|m|dl|rt|pthread|resolv)\.so\.\d)$`)

// bundledLibraries returns the paths of UCX, its modules, rdma-core and libnl in the archive.
func bundledLibraries(t *testing.T) []string {
	t.Helper()
	libraries, err := filepath.Glob(root + "/lib/remotedram/lib/*.so*")
	must(t, err)
	modules, err := filepath.Glob(root + "/lib/remotedram/lib/ucx/*")
	must(t, err)
	if len(libraries) == 0 || len(modules) == 0 {
		t.Fatalf("the archive has %d bundled libraries and %d modules", len(libraries), len(modules))
	}
	return append(libraries, modules...)
}

func TestTheArchiveNeedsOnlyGlibc(t *testing.T) {
	for _, file := range append(bundledLibraries(t), root+"/bin/rdram", root+"/lib/librdram.so") {
		if strings.Contains(file, "cuda") || strings.Contains(file, "_gda") {
			continue // UCX does without these where there is no CUDA
		}
		command := exec.Command("ldd", file)
		command.Env = []string{}
		for line := range strings.Lines(run(t, command)) {
			name, place, linked := strings.Cut(strings.TrimSpace(line), " => ")
			if linked && !strings.HasPrefix(place, root) && !glibc.MatchString(name) {
				t.Errorf("%s needs %s from %s", file, name, place)
			}
		}
	}
}

// With a public name, a bundled library or symbol would replace the host's, or be replaced by it, in a process that has both.
func TestBundledLibrariesHaveOnlyPrivateNames(t *testing.T) {
	for _, path := range bundledLibraries(t) {
		library, err := elf.Open(path)
		must(t, err)
		sonames, err := library.DynString(elf.DT_SONAME)
		must(t, err)
		symbols, err := library.DynamicSymbols()
		must(t, err)
		must(t, library.Close())

		name := filepath.Base(path)
		if !strings.HasSuffix(name, ".rdram.so") || len(sonames) != 1 || sonames[0] != name {
			t.Errorf("%s has the SONAME %q, and both should be the same name that ends in .rdram.so", name, sonames)
		}
		for _, symbol := range symbols {
			if isPublic(symbol) {
				t.Errorf("%s exports %s", name, symbol.Name)
			}
		}
	}
}

// isPublic reports whether another library could bind to a symbol by its usual name.
func isPublic(symbol elf.Symbol) bool {
	switch {
	case symbol.Section == elf.SHN_UNDEF, elf.ST_BIND(symbol.Info) == elf.STB_LOCAL:
		return false
	case symbol.Section == elf.SHN_ABS:
		return false // It names a version.
	case symbol.Name == "ucs_module_global_init":
		return false // UCX looks for it only in the module that it has just opened.
	}
	return !strings.HasPrefix(symbol.Name, "remotedram_")
}
