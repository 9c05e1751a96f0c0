"""One public function per command. Each joins the parts, and holds no method of its own."""
