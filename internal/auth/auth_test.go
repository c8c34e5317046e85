package auth

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/remotedram/remotedram/internal/testutil/check"
	"github.com/remotedram/remotedram/kvstore"
)

var must = check.Must

const secret = "a-secret-of-enough-length"

func TestAPermittedQuerySelectsOnlyPermittedKeys(t *testing.T) {
	text := rapid.Map(rapid.SliceOfN(rapid.SampledFrom([]byte{0, 'a', 'b', 0xff}), 0, 3), func(b []byte) string { return string(b) })
	rapid.Check(t, func(t *rapid.T) {
		g := &Grant{Role: ReadOnly, Prefixes: []string{text.Draw(t, "granted")}}
		q := kvstore.Query{Prefix: text.Draw(t, "prefix"), Start: text.Draw(t, "start"), End: text.Draw(t, "end")}
		for _, key := range rapid.SliceOfN(text, 100, 100).Draw(t, "keys") {
			selected := strings.HasPrefix(key, q.Prefix) && key >= q.Start && (q.End == "" || key < q.End)
			if selected && g.MayAll(ReadOnly, q) == nil && g.May(ReadOnly, key) != nil {
				t.Fatalf("%q is listed", key)
			}
		}
		if err := g.MayAll(ReadOnly, kvstore.Query{Start: g.Prefixes[0], End: kvstore.PrefixEnd(g.Prefixes[0])}); err != nil {
			t.Fatal(err)
		}
	})
}

func TestTokenLines(t *testing.T) {
	for line, want := range map[string]string{
		"a admin " + secret:                                    `admin []`,
		"a\tREAD_ONLY  " + secret + " x/ # a team":             `read-only ["x/"]`,
		"a read-write " + secret + " # x/":                     `read-write []`,
		"a read-write " + secret + ` "# x\"\n"`:                `read-write ["# x\"\n"]`,
		fmt.Sprintf("a admin sha256:%x a#b", digestOf(secret)): `admin ["a#b"]`,
	} {
		k, err := NewKeyring(Secrets{Tokens: line})
		must(t, err)
		g, err := k.Authenticate("Bearer " + secret)
		must(t, err)
		if fmt.Sprintf("%v %q", g.Role, g.Prefixes) != want {
			t.Errorf("%q gave %+v", line, g)
		}
		if _, err := k.Authenticate(fmt.Sprintf("Bearer sha256:%x", digestOf(secret))); err == nil {
			t.Error("a digest passed for its token")
		}
	}
	for _, line := range []string{
		secret, "a " + secret, "a " + secret + " admin", secret + " admin a", "a node " + secret, "a admin short", "a\x1b admin " + secret,
		"a admin " + secret + ` ""`, "a admin " + secret + ` "\q"`, "a admin " + secret + " two words", "a admin sha256:" + secret, "a admin " + secret + "\nb read-only " + secret,
	} {
		if _, err := NewKeyring(Secrets{Tokens: line}); err == nil || !strings.Contains(err.Error(), "line ") || strings.Contains(err.Error(), secret) {
			t.Errorf("%q gave %v", line, err)
		}
	}
}

func TestAFolderIsNeverOverwrittenAndRenews(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "new")
	must(t, Create(dir, []string{"node1", "10.0.0.1"}))
	read := func(name string) string {
		text, err := os.ReadFile(filepath.Join(dir, name))
		must(t, err)
		return string(text)
	}
	key, cert := read(ClusterKeyFile), read(NodeCertFile)
	if _, err := AddToken(dir, "admin", ReadOnly, ""); err == nil || Create(dir, nil) == nil {
		t.Error("a secret was made twice")
	}
	must(t, Renew(dir, nil))
	renewed, err := loadTLSMaterial("", filepath.Join(dir, NodeCertFile), filepath.Join(dir, NodeKeyFile))
	must(t, err)
	if leaf := renewed.cert.Leaf; read(ClusterKeyFile) != key || read(NodeCertFile) == cert || leaf.VerifyHostname("node1") != nil || leaf.VerifyHostname("10.0.0.1") != nil {
		t.Error("the wrong things were renewed")
	}
	entries, err := os.ReadDir(dir)
	must(t, err)
	for _, entry := range entries {
		if info, _ := entry.Info(); info.Mode().Perm() != 0o600 && filepath.Ext(entry.Name()) != ".pem" {
			t.Errorf("%s has mode %v", entry.Name(), info.Mode())
		}
	}
}

func TestAReplacedTokenFileIsUsedAndABrokenOneIsNot(t *testing.T) {
	path := filepath.Join(t.TempDir(), "token")
	must(t, os.WriteFile(path, []byte(secret), 0o600))
	id, err := Credentials{}.Identity(func(name string) string { return map[string]string{"RDRAM_TOKEN_FILE": path}[name] })
	must(t, err)
	for _, text := range []string{secret + "2", ""} {
		must(t, os.WriteFile(path, []byte(text), 0o600))
		if id.current().token != secret+"2" {
			t.Errorf("after %q the token is %q", text, id.current().token)
		}
	}
	if _, err := (Credentials{TokenFile: secret}).Identity(func(string) string { return "" }); err == nil || strings.Contains(err.Error(), secret) {
		t.Errorf("a token in place of its file gave %v", err)
	}
}
